"""A run that will barely learn gets one warning, with the cause and the remedy. An ordinary run gets none."""

import logging

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import models
from memopt_core import REGISTRY, create_optimizer
from support import randn


@pytest.fixture
def warnings_of(caplog):
    def run(model, name="nanoadam", steps=0, **options):
        caplog.clear()
        optimizer = create_optimizer(name, model, **options)
        optimizer.attach(model)
        for step in range(steps):
            loss = model(randn(8, 64, seed=step)).sin().sum() if "Linear" in repr(model)[:30] else None
            optimizer.backward(model(**models.batch(step)).loss if loss is None else loss)
            optimizer.step()
            optimizer.zero_grad()
        return [record.message for record in caplog.records if record.levelno >= logging.WARNING]

    return run


@pytest.mark.parametrize("name", REGISTRY)
def test_an_ordinary_run_gets_none(warnings_of, name):
    options = {key: 4 for key in ("rank", "m") if REGISTRY[name].takes(key)}
    options |= {"lr": 2e-5} if name == "column_adam" else {}  # its scale has no cap, and torch's default is too high
    assert warnings_of(models.seeded(models.llama), name, steps=11, **options) == []


@pytest.mark.parametrize("name", ["column_adafactor", "apollo"])
def test_bf16_weights_that_were_loaded_in_fp32(warnings_of, name):
    options, model = {"lr": 1e-5, "rank": 4}, models.seeded(models.llama).bfloat16()
    assert warnings_of(model, name, **options) == []
    (warning,) = warnings_of(model.float(), name, **options)
    assert "model_init_kwargs={'dtype': 'bfloat16'}" in warning
    assert warnings_of(models.llama().half().float(), name, **options) == []


def test_adamws_rate(warnings_of):
    (warning,) = warnings_of(models.llama(), lr=2e-5, steps=2, no_decay=["lm_head.weight"])
    assert "35 to 100 times" in warning
    assert warning.endswith("try lr=0.001.")
    assert warnings_of(models.llama(), lr=2e-5, k_init=0.5) == warnings_of(models.llama(), lr=5e-4) == []


@pytest.mark.parametrize("way", ["zeros", "masked", "masked for good", "masked by hand"])
def test_zeros_and_pruning(warnings_of, way):
    layer = models.seeded(nn.Linear, 64, 64)
    if way == "zeros":
        nn.init.zeros_(layer.weight)
    elif way == "masked by hand":
        kept = layer.weight.abs() > 0.03
        layer.weight.register_hook(lambda grad: grad * kept)
    else:
        prune.l1_unstructured(layer, "weight", 0.3)
        way == "masked" or prune.remove(layer, "weight")
    (warning,) = warnings_of(layer, steps=12)
    assert " in weight" in warning
    assert "exclude_layers" in warning
    assert warnings_of(layer, steps=12, exclude_layers="weight")[0].startswith("nanoadam compresses nothing")


def test_a_fragment_that_matches_nothing(warnings_of):
    (warning,) = warnings_of(models.llama(), exclude_layers=["embed_token", "classifier", "down_prj"])
    assert warning == "exclude_layers='down_prj' matches no parameter. Did you mean 'down_proj'?"


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.optimizer.group_switch])
def test_nothing_is_compressed(warnings_of, name):
    (warning,) = warnings_of(peft.get_peft_model(models.llama(), peft.LoraConfig(r=4)), name)
    assert "is plain AdamW: all that is trainable is adapters" in warning


def test_sparse_layers_beside_adapters(warnings_of):
    model = peft.get_peft_model(models.llama(), peft.LoraConfig(r=4, modules_to_save=["embed_tokens"]))
    (warning,) = warnings_of(model, lr=2e-4)
    assert "suits the adapters" in warning


def test_a_quantised_model(warnings_of):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    quantised = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    (warning,) = warnings_of(nn.Sequential(nn.Embedding(9, 64), quantised))
    assert "quantised, such as 1.weight" in warning
    assert "choose column_adafactor" in warning

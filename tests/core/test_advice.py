"""A run that will barely learn gets one warning, with the cause and the remedy. An ordinary run gets none."""

import logging

import peft
import pytest

import models
from memopt_core import REGISTRY, create_optimizer


@pytest.fixture
def warnings_of(caplog):
    def run(model, name="nanoadam", steps=0, **options):
        caplog.clear()
        optimizer = create_optimizer(name, model, **options)
        optimizer.attach(model)
        for step in range(steps):
            optimizer.backward(model(**models.batch(step)).loss)
            optimizer.step()
            optimizer.zero_grad()
        return [record.message for record in caplog.records if record.levelno >= logging.WARNING]

    return run


@pytest.mark.parametrize("name", REGISTRY)
def test_an_ordinary_run_gets_none(warnings_of, name):
    options = {key: 4 for key in ("rank", "m") if REGISTRY[name].takes(key)}
    assert warnings_of(models.seeded(models.llama), name, steps=11, **options) == []


@pytest.mark.parametrize("name", ["column_adafactor", "apollo"])
def test_bf16_weights_that_were_loaded_in_fp32(warnings_of, name):
    options, model = {"lr": 1e-5, "rank": 4}, models.seeded(models.llama).bfloat16()
    assert warnings_of(model, name, **options) == []
    (warning,) = warnings_of(model.float(), name, **options)
    assert "dtype=torch.bfloat16" in warning
    assert warnings_of(models.llama().half().float(), name, **options) == []


def test_a_fragment_that_matches_nothing(warnings_of):
    (warning,) = warnings_of(models.llama(), exclude_layers=["embed_token", "classifier", "down_prj"])
    assert warning == "exclude_layers='down_prj' matches no parameter. Did you mean 'down_proj'?"


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if entry.optimizer.group_switch])
def test_nothing_is_compressed(warnings_of, name):
    (warning,) = warnings_of(peft.get_peft_model(models.llama(), peft.LoraConfig(r=4)), name)
    assert "is plain AdamW: all that is trainable is adapters" in warning

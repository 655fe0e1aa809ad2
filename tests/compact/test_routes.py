"""The largest tensors do not escape: stacked experts, a head under a chunked loss, and a compiled model's layers."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import models
from memopt_core.gradients.selected import SelectedStore
from runs import BUILDERS, assert_compact_equals_dense, column_adafactor, column_adam, model_loss, nanoadam
from support import randn

every_builder = pytest.mark.parametrize("build", BUILDERS)
with_stacked_experts = pytest.mark.skipif(transformers.__version__ < "5", reason="experts are plain layers in 4.57")
SIZES = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 40, "num_local_experts": 3, "num_experts_per_tok": 2}


def mixtral(way):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(experts_implementation=way, **SIZES))


def gpt_oss(way):
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(experts_implementation=way, head_dim=8, **SIZES))


def llama4(way):
    config = transformers.Llama4TextConfig(head_dim=8, intermediate_size_mlp=24, pad_token_id=None, **SIZES)
    return transformers.Llama4ForCausalLM(config)


MIXTURES = [(mixtral, "eager"), (mixtral, "grouped_mm"), (gpt_oss, "eager"), (gpt_oss, "grouped_mm"), (llama4, None)]


@pytest.fixture
def formed(monkeypatch):
    """The names of the weights whose dense gradient was formed."""
    names = []
    monkeypatch.setattr(SelectedStore, "note_dense", lambda self, param: names.append(self.label(param)))
    return names


@with_stacked_experts
@pytest.mark.parametrize(("make", "way"), [*MIXTURES, (mixtral, "batched_mm")])
def test_stacked_experts(make, way, formed):
    assert_compact_equals_dense(lambda: make(way))
    assert any(name.endswith("_proj") for name in formed) == (way == "batched_mm")  # which copies the weights anyway


@with_stacked_experts
@pytest.mark.parametrize(("make", "way"), MIXTURES)
def test_an_experts_columns_are_its_inputs_and_the_model_stays_ordinary(make, way):
    model = make(way)
    optimizer = column_adam(model)
    model_loss(model, 0).backward()
    optimizer.step()
    (experts,) = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
    assert type(experts.down_proj) is nn.Parameter
    assert len(optimizer.state[experts.down_proj]["columns"]) == 0.2 * 40


def tied_llama():
    return models.llama(tie_word_embeddings=True, num_hidden_layers=1)


@pytest.mark.parametrize(("make", "by_columns"), [(models.gpt2, column_adam), (tied_llama, column_adafactor)])
def test_a_compiled_model(make, by_columns, formed):
    def compiled():
        torch.compiler.reset()
        (model := make().eval()).loss_type = "ForCausalLM"
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    assert_compact_equals_dense(compiled, builders=[nanoadam, by_columns])
    assert formed == []


@pytest.mark.parametrize("make", [models.gpt2, models.llama])
def test_column_adam_keeps_no_whole_input(make):
    def kept(trains):
        model, tensors = make(), {}
        for param in model.parameters():
            param.requires_grad_(trains or param.dim() == 1)
        optimizer = column_adam(model) if trains else None
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: tensors.setdefault(id(each), each), lambda each: each
        ):
            model_loss(model, 0)
        weights = {param.data_ptr() for param in model.parameters()}
        storages = {each.data_ptr(): each.nbytes for each in tensors.values() if each.data_ptr() not in weights}
        return sum(storages.values()), optimizer

    features = 2 * (3 * 16 + 64) + 16 if make is models.gpt2 else 2 * (6 * 16 + 24)
    assert 0 < kept(True)[0] - kept(False)[0] < 0.45 * features * 32 * 4


@every_builder
def test_checkpointing_recomputes_no_more_than_for_a_frozen_model(build):
    def recomputed(trains):
        layers, inputs = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)), randn(5, 16).requires_grad_()
        optimizer, totals = build(layers) if trains else layers.requires_grad_(False), []
        for run in (layers, lambda inputs: checkpoint(layers, inputs, use_reentrant=False)):
            with FlopCounterMode(display=False) as counter:
                run(inputs).sum().backward()
            totals.append(counter.get_total_flops())
            optimizer.zero_grad()
        return totals[1] - totals[0]

    assert recomputed(True) == recomputed(False) == 2 * 5 * 16 * 24


@every_builder
def test_a_large_dense_gradient_is_logged_once_with_its_size(build, caplog):
    layer = nn.Linear(4096, 4096)
    optimizer = build(layer)
    layer(randn(4096)).sum().backward()
    assert "dense gradient" not in caplog.text
    for _ in range(2):
        (layer.weight @ randn(4096)).sum().backward()
    assert caplog.text.count("The dense gradient of weight (64.0 MiB) is formed") == 1
    assert optimizer.grad_norm() > 0

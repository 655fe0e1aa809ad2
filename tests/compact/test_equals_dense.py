"""Compact and dense gradients give the same run, however the weights are used."""

import peft
import pytest
import torch
from accelerate import dispatch_model
from torch import nn

import models
from runs import BUILDERS, NewShapes, assert_compact_equals_dense, model_loss, nanoadam, run
from support import needs_triton, randn


def tied_llama():
    return models.llama(tie_word_embeddings=True)


@pytest.mark.parametrize("make", [models.gpt2, models.llama, tied_llama, models.bert, models.t5, models.ConvNet])
@pytest.mark.parametrize("options", [{}, {"k_init": 0.6}, {"backend": "torch"}], ids=["sampled", "tiled", "torch"])
def test_architectures(make, options):
    assert_compact_equals_dense(make, compress_heads=True, **options)


@needs_triton
def test_triton_kernels():
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def make():
        return nn.Sequential(nn.Embedding(models.VOCABULARY, 8), nn.Linear(8, 30)).to(device)

    def loss(model, seed):
        return model(models.batch(seed)["input_ids"].to(device)).square().mean()

    assert_compact_equals_dense(make, loss, backend="triton", k_init=0.02, block_size=256)


def test_a_falling_density_and_float64():
    schedule = {"dynamic_density": True, "end_density": 0.05, "density_interval": 2, "total_steps": 4}
    assert_compact_equals_dense(lambda: models.gpt2().double(), **schedule)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [models.gpt2, tied_llama])
def test_activation_checkpointing(make, reentrant):
    def checkpointed():
        model = make()
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": reentrant})
        return model

    assert_compact_equals_dense(checkpointed)


def test_offloaded_activations():
    def loss(model, seed):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return model_loss(model, seed)

    assert_compact_equals_dense(tied_llama, loss)


def test_a_layer_that_is_shared_read_directly_and_penalised():
    def loss(layer, seed):
        hidden = layer(layer(randn(3, 12, seed=seed)).tanh()) @ layer.weight
        return layer(input=hidden).square().mean() + layer(hidden[0]).sum() + layer.weight.square().sum()

    assert_compact_equals_dense(lambda: nn.Linear(12, 12), loss)


def test_attention_that_reads_its_weights_functionally():
    def loss(layer, seed):
        return layer(randn(5, 2, 8, seed=seed))[..., 0].square().mean()

    assert_compact_equals_dense(lambda: nn.TransformerEncoderLayer(8, 2, 16), loss)


@pytest.mark.parametrize("options", [{"padding_idx": -2}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}])
def test_embedding_options(options):
    def loss(layer, seed):
        return layer(models.batch(seed)["input_ids"].int() % 9).sin().mean()

    assert_compact_equals_dense(lambda: nn.Embedding(9, 16, **options), loss)


def test_input_gradients_and_their_penalty():
    def loss(model, seed):
        inputs = randn(4, 9, seed=seed).requires_grad_()
        output = model(inputs * inputs.cos()).square().sum()
        return output + torch.autograd.grad(output, inputs, create_graph=True)[0].square().sum()

    assert_compact_equals_dense(lambda: nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9)), loss)


def test_a_users_gradient_hook_still_applies():
    def make():
        model = models.gpt2()
        model.transformer.wte.weight.register_hook(lambda grad: -grad)
        return model

    assert_compact_equals_dense(make)


def test_peft_adapters_beside_frozen_layers():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"], init_lora_weights=False)
    assert_compact_equals_dense(lambda: peft.get_peft_model(models.llama(), config))


def test_a_quantised_layer_beside_trainable_ones():
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def make():
        quantised = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
        assert quantised.weight.dtype == torch.uint8
        return nn.Sequential(nn.Linear(9, 64), quantised.requires_grad_(False), nn.Linear(64, 9))

    assert_compact_equals_dense(make, lambda model, seed: model(randn(4, 9, seed=seed)).square().mean())


def test_a_device_map_with_a_frozen_part_on_disk(tmp_path):
    def make():
        model = models.llama()
        model.model.layers[0].requires_grad_(False)
        last = 0 if torch.cuda.is_available() else "cpu"
        places = dict.fromkeys(
            ["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], last
        )
        return dispatch_model(model, places | {"model.layers.0": "disk"}, offload_dir=tmp_path, force_hooks=True)

    assert_compact_equals_dense(make)


def test_weights_loaded_after_construction_count():
    late, early = models.gpt2(), models.seeded(models.gpt2)
    optimizer = nanoadam(late)
    late.load_state_dict(early.state_dict())
    torch.testing.assert_close(run(late, optimizer), run(early, nanoadam(early)), rtol=0, atol=0)


@pytest.mark.parametrize("make", [models.gpt2, tied_llama])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]
)
@pytest.mark.parametrize("build", BUILDERS)
def test_half_precision_gradients(build, make, dtype, autocast):
    def moments(compact):
        model = models.seeded(make).to(torch.float32 if autocast else dtype).eval()
        optimizer = build(model, compact)
        with torch.autocast("cpu", dtype, enabled=autocast):
            loss = model_loss(model, 0)
        (loss * 100).backward()
        optimizer.step()
        states = [member.state for member in optimizer.members()]
        return [state["exp_avg"] if "exp_avg" in state else state["row_var"].sqrt() for state in states]

    for compact, dense in zip(moments(True), moments(False), strict=True):
        assert compact.dtype == torch.float32
        assert (compact - dense).norm() <= 0.02 * dense.norm()


@pytest.mark.parametrize("make", [models.gpt2, tied_llama, models.bert, models.t5])
@pytest.mark.parametrize("build", BUILDERS)
def test_no_dense_gradient_is_ever_formed(build, make):
    def formed(compact):
        model = models.seeded(make)
        optimizer = build(model, compact)
        loss = model(**models.batch(0, size=5))["loss"]
        with NewShapes() as created:
            loss.backward()
        sparse = [member.param for member in optimizer.members() if optimizer.store.watches(member)]
        assert all((type(param.grad) is not torch.Tensor) == compact for param in sparse)
        unwatched = [member for member in optimizer.members() if not optimizer.store.watches(member)]
        assert all(member.param.shape[1] <= 3 for member in unwatched if member.compressed)
        dense = {member.param.shape for member in unwatched}
        dense |= {param.shape for param in sparse if param.shape[1] <= 3}  # all its columns may be selected
        return created.shapes & {shape for param in sparse for shape in (param.shape, param.shape[::-1])} - dense

    assert formed(compact=False)
    assert not formed(compact=True)


@pytest.mark.parametrize("change", ["frozen", "hooked"])
def test_a_weight_that_is_frozen_or_hooked_between_the_two_passes(change):
    hooks = []

    def loss(model, seed):
        model.requires_grad_()
        hooks and hooks.pop().remove()
        value = model_loss(model, seed)
        weight = model.transformer.wte.weight
        weight.requires_grad_(False) if change == "frozen" else hooks.append(weight.register_hook(torch.neg))
        return value

    assert_compact_equals_dense(models.gpt2, loss)

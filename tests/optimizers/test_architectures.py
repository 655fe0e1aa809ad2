"""In real architectures, every tensor moves about as far as its method intends, beside AdamW on the same gradients."""

import copy
import functools
import math

import diffusers
import pytest
import torch
import transformers

import models
from memopt_core import REGISTRY, create_optimizer
from support import randn

LR, STEPS, RANK, DENSITY = 1e-6, 6, 4, 0.05


def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[24, 48], depths=[1, 1], layer_scale_init_value=0.1)
    return transformers.ConvNextForImageClassification(config), lambda draw: {"pixel_values": draw(2, 3, 32, 32)}


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return transformers.ResNetForImageClassification(config), lambda draw: {"pixel_values": draw(4, 3, 32, 32)}


def tokens(draw):
    return (draw(4, 16).abs() * 40).long() % models.VOCABULARY


def mamba():
    config = transformers.MambaConfig(vocab_size=models.VOCABULARY, hidden_size=48, num_hidden_layers=1, state_size=8)
    return transformers.MambaForCausalLM(config), lambda draw: {"input_ids": tokens(draw)}


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [16, 32], "layers_per_block": 1, "cross_attention_dim": 24, "norm_num_groups": 4}
    return diffusers.UNet2DConditionModel(**blocks, **sizes), lambda draw: {
        "sample": draw(2, 4, 8, 8),
        "timestep": draw(2).abs() * 300,
        "encoder_hidden_states": draw(2, 5, 24),
    }


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_embeds_ada_norm": 4}
    return diffusers.DiTTransformer2DModel(sample_size=8, **sizes).eval(), lambda draw: {
        "hidden_states": draw(4, 4, 8, 8),
        "timestep": (draw(4).abs() * 300).long(),
        "class_labels": torch.arange(4),
    }


def whisper():
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _WHISPER.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=models.VOCABULARY, d_model=32, max_source_positions=16, max_target_positions=16, **sizes | ids
    )
    model = transformers.WhisperForConditionalGeneration(config)
    return model, lambda draw: {"input_features": draw(4, 80, 32), "decoder_input_ids": tokens(draw)}


_WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}


def wav2vec2():
    convolutions = {"conv_dim": [24, 24], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_conv_pos_embeddings": 16}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**convolutions, **sizes))
    return model.eval(), lambda draw: {"input_values": draw(2, 400)}


@functools.cache
def with_gradients(make):
    """The model, and real gradients for each step, scaled so that no `eps` matters."""
    (model, inputs), steps = models.seeded(make), []
    for step in range(STEPS):
        output = model(**inputs(functools.partial(randn, seed=step)))[0]
        (output - randn(*output.shape, seed=99)).square().mean().backward()
        grads = {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
        steps.append({name: grad.double() / grad.norm() for name, grad in grads.items() if grad.any()})
        model.zero_grad()
    return model.double(), steps


def moves(make, build):
    start, steps = with_gradients(make)
    optimizer = build(model := copy.deepcopy(start))
    for grads in steps:
        for name, grad in grads.items():
            model.get_parameter(name).grad = grad.clone()
        optimizer.step()
    return optimizer, {name: (model.get_parameter(name) - start.get_parameter(name)).detach() for name in steps[0]}


def intended_share(name, member):
    """The mean movement over AdamW's that the rule aims at."""
    if not member.compressed or name.startswith(("column", "stream", "local", "apollo")):
        return 1
    if name == "nanoadam":
        return DENSITY
    shape = member.param.shape
    return math.sqrt(RANK / min(len(member.param), math.prod(shape[1:])))


ADAM_SIZED = [name for name in REGISTRY if name not in ("sparse_mfac", "adahessian", "local_sgd")]


@pytest.mark.parametrize("name", ADAM_SIZED)
@pytest.mark.parametrize("make", [convnext, resnet, mamba, unet, dit, whisper, wav2vec2])
def test_every_tensor_moves_within_a_sane_factor(make, name):
    options = {"k_init": DENSITY, "max_relative_step": 0} if name == "nanoadam" else {}
    options |= {"rank": RANK} if name in ("ldadamw", "dct_adamw", "apollo") else {}
    options |= {"backend": "torch"} if REGISTRY[name].takes("backend") else {}
    _, adamw = moves(make, lambda model: torch.optim.AdamW(model.parameters(), LR, weight_decay=0))
    optimizer, ours = moves(make, lambda model: create_optimizer(name, model, LR, weight_decay=0, **options))
    factors = {
        member.name: float(ours[member.name].abs().mean() / adamw[member.name].abs().mean())
        / intended_share(name, member)
        for member in optimizer.members()
        if member.name in ours
    }
    assert {key: round(factor, 3) for key, factor in factors.items() if not 1 / 4 < factor < 4} == {}

"""Tiny models, loaded through real quantisers."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import models

# On a CPU with bf16 instructions, a model that memopt has not set up would evaluate in bf16, and be no exact reference.
pytest.importorskip("bitsandbytes").nn.modules.has_avx512bf16 = lambda: False

WIDE = {"hidden_size": 64, "intermediate_size": 128}
QUANTISERS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
    "torchao": None,
}


def saved_base(folder, make=models.llama, **settings):
    models.seeded(make, **settings or WIDE).save_pretrained(folder)
    return folder


def load(folder, quantiser="nf4", kind=AutoModelForCausalLM, dtype=torch.float32, skip=None, **more):
    torch.manual_seed(0)
    if quantiser != "torchao":
        config = BitsAndBytesConfig(**QUANTISERS[quantiser], llm_int8_skip_modules=skip)
    else:
        config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    return kind.from_pretrained(folder, quantization_config=config, dtype=dtype, device_map="cpu", **more)


def packed_weights(model):
    weights = (layer.weight for name, layer in model.named_modules() if name.endswith("_proj"))
    return [getattr(weight, "qdata", weight.data).clone() for weight in weights]


def trainable(model):
    return {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}


@torch.no_grad()
def logits(model):
    return model.eval()(models.batch(9)["input_ids"]).logits

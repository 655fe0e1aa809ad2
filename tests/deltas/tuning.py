"""Saved bases and fine-tunes."""

import copy

import pytest
import torch
import transformers

import models
from memopt_core import create_optimizer

WIDE = {"hidden_size": 64, "intermediate_size": 96}


def pythia():  # Transformers 5 renames its head as it loads
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": models.VOCABULARY}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**WIDE, **config))


def llava():  # and all of this one's layers, whose settings are nested too
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = models.llama().config, transformers.CLIPVisionConfig(image_size=32, **shape)
    return transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=99)
    )


def mixtral():  # it fuses this one's experts
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=models.VOCABULARY, **WIDE, **config))


needs_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="Transformers 4 converts otherwise")


def trained(base, name="nanoadam", steps=2, **options):
    model = copy.deepcopy(base)
    optimizer = create_optimizer(name, model, lr=1e-2, backend="torch", **{"weight_decay": 0.0} | options)
    for step in range(steps):
        batch = models.batch(step)
        if "Classification" in type(model).__name__:
            batch["labels"] = batch["labels"][:, 0] % model.config.num_labels
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def saved(folder, base, tuned, **options):
    base.save_pretrained(folder / "base", **options)
    tuned.save_pretrained(folder / "tuned", **options)
    return folder / "base", folder / "tuned"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exactly(tensors):
    return {
        name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }

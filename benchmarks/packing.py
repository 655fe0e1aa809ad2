"""Building a model with random weights in NF4, without ever holding them all unquantised."""

from collections.abc import Callable

import torch
from torch import nn


def in_nf4(make: Callable[[], nn.Module], device: str) -> nn.Module:
    """Return the Llama that `make` builds, as `from_pretrained` would load it for QLoRA."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    with torch.device("meta"):
        model = make()
    body, dtype = model.model, model.dtype
    for name in [name for name, layer in body.named_modules() if isinstance(layer, nn.Linear)]:
        outputs, inputs = body.get_submodule(name).weight.shape
        layer = Linear4bit(inputs, outputs, False, dtype, quant_type="nf4", device="meta")
        weights = torch.empty(outputs, inputs, dtype=dtype, device=device).normal_(std=0.02)  # a CPU would take minutes
        layer.weight = Params4bit(weights, requires_grad=False, quant_type="nf4", module=layer).to(device)
        body.set_submodule(name, layer)
    for module in model.modules():
        if any(param.is_meta for param in module.parameters(recurse=False)):
            weight = module.to_empty(device=device).weight
            nn.init.normal_(weight, std=0.02) if weight.dim() > 1 else nn.init.ones_(weight)
    body.rotary_emb = type(body.rotary_emb)(model.config).to(device)
    model.tie_weights()
    model.is_loaded_in_4bit = True  # which peft reads
    return model

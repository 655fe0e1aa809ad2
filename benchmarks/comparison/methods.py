"""The contenders. All have the same rank, and all train a pooler densely, which matters more than the method."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from memopt_core import create_optimizer
from memopt_core.engine.roles import roles_in

RANK = 8
INTERVAL = 50  # steps between GaLore's and APOLLO's projections, and NanoAdam's selections
WINDOW = 128
HEAD_RATE = 1e-2

# From a model, a rate and whether the model is pretrained. A method may change the model in place.
Builder = Callable[[nn.Module, float, bool], torch.optim.Optimizer]


@dataclass(frozen=True)
class Method:
    label: str
    build: Builder
    first_rates: tuple[float, float]  # where the search starts, for fine-tuning and from scratch
    package: str | None = None  # a peer's module, if it is not torch
    is_ours: bool = False
    steps_to_fill: int = 0  # before which a step is cheaper than it will be

    def load(self) -> None:
        if self.package is not None:
            importlib.import_module(self.package)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _adamw(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    return torch.optim.AdamW(_trainable(model), lr, weight_decay=0, fused=True)


def _adafactor(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    from transformers import Adafactor

    return Adafactor(model.parameters(), lr, scale_parameter=False, relative_step=False)  # as Trainer sets it up


def _adamw_8bit(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr, weight_decay=0)


def _projected_groups(model: nn.Module, **options: Any) -> list[dict[str, Any]]:
    """The same matrices that our low-rank methods compress, and the rest."""
    roles = roles_in(model)
    matrices, others = [], []
    for name, param in model.named_parameters():
        (matrices if param.dim() == 2 and roles[name] == "other" else others).append(param)
    projected = {"params": matrices, "rank": RANK, "update_proj_gap": INTERVAL, "proj_type": "std"}
    return [projected | options, {"params": others}]


def _galore(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    from galore_torch import GaLoreAdamW

    return GaLoreAdamW(_projected_groups(model, scale=2 if pretrained else 0.25), lr, no_deprecation_warning=True)


def _apollo(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    from apollo_torch import APOLLOAdamW

    return APOLLOAdamW(_projected_groups(model, scale=1, proj="random", scale_type="channel"), lr)


def _lora(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
    from peft import LoraConfig, inject_adapter_in_model

    roles = roles_in(model)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    targets = [name for name in layers if roles.get(f"{name}.weight") == "other"]
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets), model)
    for name, param in model.named_parameters():
        if roles.get(name) == "pooler":
            param.requires_grad_()
    return _adamw(model, lr, pretrained)


def _ours(name: str, label: str, first_rates: tuple[float, float], **options: Any) -> dict[str, Method]:
    def build(model: nn.Module, lr: float, pretrained: bool) -> torch.optim.Optimizer:
        return create_optimizer(name, model, lr, log_every=0, **options)

    return {name: Method(label, build, first_rates, is_ours=True, steps_to_fill=options.get("m", 0))}


METHODS = {
    "adamw": Method("AdamW, fused", _adamw, (1e-4, 1e-3)),
    **_ours("nanoadam", "NanoAdam", (3e-3, 3e-2), mask_interval=INTERVAL, compact_grads=True),
    **_ours("ldadamw", "LDAdamW", (3e-4, 3e-3), rank=RANK),
    **_ours("dct_adamw", "DCT-AdamW", (3e-4, 3e-3), rank=RANK),
    **_ours("sparse_mfac", "Sparse M-FAC", (1e-3, 1e-3), m=WINDOW),
    **_ours("adahessian", "AdaHessian", (3e-3, 3e-2), block_length=32),
    "adafactor": Method("Adafactor", _adafactor, (1e-4, 1e-3)),
    "adamw_8bit": Method("AdamW, 8-bit", _adamw_8bit, (1e-4, 1e-3), "bitsandbytes"),
    "galore": Method("GaLore", _galore, (3e-4, 1e-2), "galore_torch"),
    "apollo": Method("APOLLO", _apollo, (3e-4, 1e-2), "apollo_torch"),
    "lora": Method("LoRA", _lora, (1e-3, 1e-2), "peft"),
}


def optimizers_for(method: str, model: nn.Module, lr: float, pretrained: bool) -> list[torch.optim.Optimizer]:
    """The method's, and AdamW for a new head: a short run would otherwise only show whose rate suits that head."""
    body = set(model.base_model.parameters())
    head = [param for param in model.parameters() if param not in body]
    own = METHODS[method].build(model.base_model if head else model, lr, pretrained)
    return [own, torch.optim.AdamW(head, HEAD_RATE, weight_decay=0, fused=True)] if head else [own]


def backward(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    getattr(optimizer, "backward", torch.Tensor.backward)(loss)

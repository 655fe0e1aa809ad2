"""The contenders, and which parameters each of them is responsible for."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from memopt_core import REGISTRY, create_optimizer
from memopt_core.engine.roles import roles_in

RANK = 16
SHARE = 0.05  # of the matrices' weights, which ColumnAdam trains at a time
GALORE_INTERVAL = 50
WINDOW = 128
HEAD_RATE = 1e-2

Named = list[tuple[str, nn.Parameter]]
Optimizer = torch.optim.Optimizer
# From the model, the parameters that are the method's, and a learning rate. It may change the model in place.
Builder = Callable[[nn.Module, Named, float], Optimizer]


@dataclass(frozen=True)
class Method:
    label: str
    build: Builder
    # Where the search starts, as a multiple of AdamW's learning rate, for fine-tuning and from scratch. None: not run.
    multiples: tuple[float | None, float | None]
    by_name: Callable[[nn.Module, float], Optimizer] | None = None  # as `optim=` alone builds it
    embeddings: Literal["dense", "own", "frozen"] = "dense"  # of a pretrained model
    package: str | None = None  # a peer's module, if it is not torch
    is_ours: bool = False

    def load(self) -> None:
        if self.package is not None:
            importlib.import_module(self.package)


def _adamw(model: nn.Module, named: Named, lr: float) -> Optimizer:
    return torch.optim.AdamW([param for _, param in named], lr, weight_decay=0, fused=True)


def _adafactor(model: nn.Module, named: Named, lr: float) -> Optimizer:
    from transformers import Adafactor

    return Adafactor([param for _, param in named], lr, scale_parameter=False, relative_step=False)  # as in Trainer


def _adamw_8bit(model: nn.Module, named: Named, lr: float) -> Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit([param for _, param in named], lr, weight_decay=0)


def _projected(named: Named, interval: int, **options: Any) -> dict[str, Any]:
    params = [param for _, param in named]
    return {"params": params, "rank": RANK, "update_proj_gap": interval, "proj_type": "std", **options}


def _galore(model: nn.Module, named: Named, lr: float) -> Optimizer:
    from galore_torch import GaLoreAdamW

    return GaLoreAdamW([_projected(named, GALORE_INTERVAL, scale=1)], lr, no_deprecation_warning=True)


def _apollo_torch(model: nn.Module, named: Named, lr: float) -> Optimizer:
    """With our defaults."""
    from apollo_torch import APOLLOAdamW

    group = partial(_projected, interval=200, proj="random", scale_type="channel")
    return APOLLOAdamW([group([pair], scale=min(pair[1].shape) / RANK) for pair in named], lr)


def _as_linear(model: nn.Module, name: str) -> None:
    """peft's PaCA and SHiRA do not take GPT-2's transposed layers."""
    if not isinstance(layer := model.get_submodule(name), nn.Linear):
        linear = nn.Linear(*layer.weight.shape, device="meta")
        linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
        model.set_submodule(name, linear)


def _adapter(kind: str, equal: bool, model: nn.Module, named: Named, lr: float, rank: int = RANK) -> Optimizer:
    """With `equal`, the rank is that which trains `SHARE` of the matrices' weights."""
    import peft

    layers = [name.removesuffix(".weight") for name, _ in named]
    named.clear()  # or the transposed weights would stay in memory
    for name in layers:
        _as_linear(model, name)
    shapes = [torch.Size((layer.out_features, layer.in_features)) for layer in map(model.get_submodule, layers)]
    per_rank = sum(outputs if kind == "Paca" else outputs + inputs for outputs, inputs in shapes)
    rank = round(SHARE * sum(shape.numel() for shape in shapes) / per_rank) if equal else rank
    scale = {"Lora": {"lora_alpha": 2 * rank}, "Paca": {"paca_alpha": rank}}.get(kind, {})
    before = set(model.parameters())
    peft.inject_adapter_in_model(getattr(peft, f"{kind}Config")(r=rank, target_modules=layers, **scale), model)
    return _adamw(model, [pair for pair in model.named_parameters() if pair[1] not in before], lr)


def _peft(label: str, kind: str, equal: bool, multiple: float) -> Method:
    return Method(label, partial(_adapter, kind, equal), (multiple, None), embeddings="frozen", package="peft")


def _trainers(label: str, build: Builder, multiples: tuple[float | None, float], package: str | None = None) -> Method:
    def by_name(model: nn.Module, lr: float) -> Optimizer:
        return build(model, list(model.named_parameters()), lr)

    return Method(label, build, multiples, by_name, package=package)


def _ours(name: str, label: str, multiples: tuple[float | None, float], **options: Any) -> Method:
    def settings() -> dict[str, Any]:
        compact = {"compact_grads": True} if REGISTRY[name].capabilities.compact else {}
        return {"log_every": 0, "seed": torch.initial_seed() % 2**31} | compact | options

    def build(model: nn.Module, named: Named, lr: float) -> Optimizer:
        optimizer = REGISTRY[name].optimizer(named, lr, **settings())
        optimizer.attach(model)
        return optimizer

    def by_name(model: nn.Module, lr: float) -> Optimizer:
        return create_optimizer(name, model, lr, **settings())

    embeddings = "own" if name in ("column_adam", "nanoadam") else "dense"
    return Method(label, build, multiples, None if options else by_name, embeddings, is_ours=True)


METHODS = {
    "adamw": _trainers("AdamW, fused", _adamw, (1, 1)),
    "column_adam": _ours("column_adam", "ColumnAdam", (1, 1)),
    "nanoadam": _ours("nanoadam", "NanoAdam", (30, 30)),
    "apollo": _ours("apollo", "APOLLO", (1, 1)),
    "apollo_int8": _ours("apollo", "APOLLO, int8 gradients", (1, 1), grad_storage="int8"),
    "ldadamw": _ours("ldadamw", "LDAdamW", (3, 3)),
    "ldadamw_int8": _ours("ldadamw", "LDAdamW, int8 gradients", (None, 3), grad_storage="int8"),
    "dct_adamw": _ours("dct_adamw", "DCT-AdamW", (3, 3)),
    "sparse_mfac": _ours("sparse_mfac", "Sparse M-FAC", (None, 3), m=WINDOW),
    "adahessian": _ours("adahessian", "AdaHessian", (None, 30), block_length=32),
    "lora": _peft("LoRA, rank 16", "Lora", False, 3),
    "lora_equal": _peft("LoRA, 5%", "Lora", True, 3),
    "paca": _peft("PaCA, 5%", "Paca", True, 10),
    "shira": _peft("SHiRA, 5%", "Shira", True, 10),
    "adafactor": _trainers("Adafactor", _adafactor, (1, 1)),
    "adamw_8bit": _trainers("AdamW, 8-bit", _adamw_8bit, (None, 1), "bitsandbytes"),
    "galore": Method("GaLore", _galore, (10, 3), package="galore_torch"),
    "apollo_torch": Method("apollo-torch", _apollo_torch, (None, 1), package="apollo_torch"),
}


def optimizers_for(
    method: str, model: nn.Module, lr: float, shared_lr: float | None, pretrained: bool
) -> list[Optimizer]:
    """The method's, then one AdamW for what every method trains densely. Without `shared_lr`, the method has it all."""
    chosen, roles = METHODS[method], roles_in(model)
    if shared_lr is None:
        assert chosen.by_name is not None
        return [chosen.by_name(model, lr)]
    named: dict[str, Named] = {"own": [], "dense": [], "head": [], "frozen": []}
    for name, param in model.named_parameters():
        places = {"other": "own" if param.dim() == 2 else "dense", "task_head": "head"}
        places |= dict.fromkeys(("embedding", "vocabulary_head"), chosen.embeddings) if pretrained else {}
        named[places.get(roles[name], "dense")].append((name, param))
    own = chosen.build(model, named["own"], lr)
    for place, trained in (("dense", True), ("head", True), ("frozen", False)):
        for _, param in named[place]:
            param.requires_grad_(trained)
    rates = {"dense": shared_lr, "head": HEAD_RATE}
    groups = [{"params": [param for _, param in named[place]], "lr": rate} for place, rate in rates.items()]
    return [own, torch.optim.AdamW(groups, weight_decay=0, fused=True)]


def backward(optimizer: Optimizer, loss: torch.Tensor) -> None:
    getattr(optimizer, "backward", torch.Tensor.backward)(loss)

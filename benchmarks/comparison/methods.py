"""The contenders, and which parameters each of them is responsible for."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from memopt_core import REGISTRY, create_optimizer
from memopt_core.engine.roles import is_token_table, roles_in
from memopt_core.optimizers.column_adafactor import ColumnAdafactorOptions

RANK = 16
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
    multiple: float  # of AdamW's learning rate, where the search starts
    by_name: Callable[[nn.Module, float], Optimizer] | None = None  # as `optim=` alone builds it
    embeddings: Literal["dense", "own", "frozen"] = "dense"  # of a pretrained model
    package: str | None = None  # a peer's module, if it is not torch
    is_ours: bool = False
    load_in_4bit: bool = False
    dtype: torch.dtype | None = None  # of the weights, where it is not the task's choice
    own_rate: float | None = None  # its default, where AdamW's does not suit it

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
    """With `equal`, the rank is the lowest that trains as many weights as ColumnAdafactor, its embeddings included."""
    import peft

    roles = roles_in(model)
    tables = [param.shape for name, param in model.named_parameters() if is_token_table(roles[name])]
    layers = [name.removesuffix(".weight") for name, _ in named]
    named.clear()  # or the transposed weights would stay in memory
    for name in layers:
        _as_linear(model, name)
    shapes = [torch.Size((layer.out_features, layer.in_features)) for layer in map(model.get_submodule, layers)]
    per_rank = sum(outputs if kind == "Paca" else outputs + inputs for outputs, inputs in shapes)
    weights = sum(rows * ColumnAdafactorOptions().columns_among(columns) for rows, columns in shapes + tables)
    rank = math.ceil(weights / per_rank) if equal else rank
    scale = {"Lora": {"lora_alpha": 2 * rank}, "Paca": {"paca_alpha": rank}}.get(kind, {})
    before = set(model.parameters())
    peft.inject_adapter_in_model(getattr(peft, f"{kind}Config")(r=rank, target_modules=layers, **scale), model)
    added = [pair for pair in model.named_parameters() if pair[1] not in before]
    for _, param in added:  # as `get_peft_model` does over a bf16 model
        param.data = param.data.float()
    return _adamw(model, added, lr)


def _lora_with_fixed_inputs(model: nn.Module, named: Named, lr: float) -> Optimizer:
    _adapter("Lora", True, model, named, lr)
    for name, param in model.named_parameters():
        param.requires_grad_("lora_B" in name)
    return _adamw(model, [pair for pair in model.named_parameters() if pair[1].requires_grad], lr)


def _peft(label: str, kind: str, equal: bool, multiple: float, rank: int = RANK) -> Method:
    return Method(label, partial(_adapter, kind, equal, rank=rank), multiple, embeddings="frozen", package="peft")


def _trainers(label: str, build: Builder, package: str | None = None) -> Method:
    def by_name(model: nn.Module, lr: float) -> Optimizer:
        return build(model, list(model.named_parameters()), lr)

    return Method(label, build, 1, by_name, package=package)


def _ours(name: str, label: str, multiple: float = 1, **options: Any) -> Method:
    def settings() -> dict[str, Any]:
        compact = {"compact_grads": True} if REGISTRY[name].capabilities.compact else {}
        return {"log_every": 0, "seed": torch.initial_seed() % 2**31} | compact | options

    def build(model: nn.Module, named: Named, lr: float) -> Optimizer:
        optimizer = REGISTRY[name].optimizer(named, lr, **settings())
        optimizer.attach(model)
        return optimizer

    def by_name(model: nn.Module, lr: float) -> Optimizer:
        return create_optimizer(name, model, lr, **settings())

    embeddings = "own" if REGISTRY[name].capabilities.compact else "dense"
    return Method(label, build, multiple, by_name, embeddings, is_ours=True, own_rate=REGISTRY[name].own_rate)


METHODS = {
    "adamw": _trainers("AdamW", _adamw),
    "adamw_linear": Method("AdamW, linear layers only", _adamw, 1, embeddings="frozen"),
    "stream_adafactor": replace(_ours("stream_adafactor", "StreamAdafactor, fp32 weights"), dtype=torch.float32),
    "stream_adafactor_bf16": replace(_ours("stream_adafactor", "StreamAdafactor, bf16 weights"), dtype=torch.bfloat16),
    "stream_adafactor_nf4": replace(_ours("stream_adafactor", "StreamAdafactor over NF4"), load_in_4bit=True),
    "column_adafactor": _ours("column_adafactor", "ColumnAdafactor"),
    "column_adafactor_linear": _ours("column_adafactor", "ColumnAdafactor, `layers=linear`", 3, layers="linear"),
    "column_adafactor_20": _ours("column_adafactor", "ColumnAdafactor, `density=0.2`", density=0.2),
    "column_adafactor_50": _ours("column_adafactor", "ColumnAdafactor, `density=0.5`", density=0.5),
    "column_adafactor_100": _ours("column_adafactor", "ColumnAdafactor, `density=1`", density=1),
    "column_adafactor_int8": _ours(
        "column_adafactor", "ColumnAdafactor, `density=1`, int8 gradients", density=1, grad_storage="int8"
    ),
    "column_adafactor_release": _ours(
        "column_adafactor", "ColumnAdafactor, `density=1`, released and unclipped", density=1, grad_storage="release"
    ),
    "column_adafactor_nf4": replace(_ours("column_adafactor", "ColumnAdafactor over NF4", 3), load_in_4bit=True),
    # Of SmolLM2-135M's layers that is 1.6%, the default share at 8B. QLoRA takes as much memory at rank 2.
    "column_adafactor_nf4_11": replace(
        _ours("column_adafactor", "ColumnAdafactor over NF4, `rank=11`", 3, rank=11), load_in_4bit=True
    ),
    "column_adam": _ours("column_adam", "ColumnAdam"),
    "nanoadam": _ours("nanoadam", "NanoAdam", 10),
    "apollo": _ours("apollo", "APOLLO"),
    "apollo_int8": _ours("apollo", "APOLLO, int8 gradients", grad_storage="int8"),
    "ldadamw": _ours("ldadamw", "LDAdamW", 3),
    "ldadamw_int8": _ours("ldadamw", "LDAdamW, int8 gradients", 3, grad_storage="int8"),
    "dct_adamw": _ours("dct_adamw", "DCT-AdamW", 3),
    "sparse_mfac": _ours("sparse_mfac", "Sparse M-FAC", 3, m=WINDOW),
    "adahessian": _ours("adahessian", "AdaHessian", 30, block_length=32),
    "sparse_mfac_plain": _ours("sparse_mfac", "Sparse M-FAC"),
    "adahessian_plain": _ours("adahessian", "AdaHessian"),
    "local_sgd": _ours("local_sgd", "Local SGD"),
    "local_adamw": _ours("local_adamw", "Local AdamW"),
    "lora_1": _peft("LoRA, rank 1", "Lora", False, 30, rank=1),
    "lora": _peft("LoRA, rank 16", "Lora", False, 3),
    "lora_equal": _peft("LoRA", "Lora", True, 3),
    "lora_fixed": Method("LoRA, its first factor frozen", _lora_with_fixed_inputs, 30, None, "frozen", "peft"),
    "qlora": replace(_peft("QLoRA, rank 20", "Lora", False, 3, rank=20), load_in_4bit=True),
    # On pythia-14m this trains as many weights as either Adafactor.
    "qlora_6": replace(_peft("QLoRA, rank 6", "Lora", False, 3, rank=6), load_in_4bit=True),
    "qlora_2": replace(_peft("QLoRA, rank 2", "Lora", False, 10, rank=2), load_in_4bit=True),
    "paca": _peft("PaCA", "Paca", True, 10),
    "shira": _peft("SHiRA", "Shira", True, 10),
    "adafactor": _trainers("Adafactor", _adafactor),
    "adamw_8bit": _trainers("AdamW, 8-bit", _adamw_8bit, "bitsandbytes"),
    "galore": Method("GaLore", _galore, 3, package="galore_torch"),
    "apollo_torch": Method("apollo-torch", _apollo_torch, 1, package="apollo_torch"),
}


def optimizers_for(
    method: str, model: nn.Module, lr: float, shared_lr: float | None, pretrained: bool
) -> list[Optimizer]:
    """Return the method's optimizer, then one AdamW at `shared_lr` for what every method trains densely.

    Without `shared_lr`, the method is set up as its users would: with one learning rate, or for adapters nothing else.
    """
    chosen, roles = METHODS[method], roles_in(model)
    if shared_lr is None and chosen.by_name is not None:
        return [chosen.by_name(model, lr)]
    named: dict[str, Named] = {"own": [], "dense": [], "head": [], "frozen": []}
    rest = "frozen" if shared_lr is None and chosen.embeddings == "frozen" else "dense"
    for name, param in model.named_parameters():
        places = {"other": "own" if param.dim() == 2 else rest, "task_head": "head"}
        if pretrained and is_token_table(roles[name]):
            places[roles[name]] = chosen.embeddings
        named[places.get(roles[name], rest)].append((name, param))
    own = chosen.build(model, named["own"], lr)
    for place, trained in (("dense", True), ("head", True), ("frozen", False)):
        for _, param in named[place]:
            param.requires_grad_(trained)
    rates = {"dense": shared_lr or lr, "head": HEAD_RATE if shared_lr else lr}
    groups = [{"params": [param for _, param in named[place]], "lr": rate} for place, rate in rates.items()]
    return [own, torch.optim.AdamW(groups, weight_decay=0, fused=True)]


def backward(optimizer: Optimizer, loss: torch.Tensor) -> None:
    getattr(optimizer, "backward", torch.Tensor.backward)(loss)

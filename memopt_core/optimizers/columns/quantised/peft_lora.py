"""Taking over a LoRA adapter that peft trained. It becomes the frozen, earlier change of each layer's overlay."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.origin import LOADED
from memopt_core.optimizers.columns.quantised.overlay import Change

_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others rewrite the base
_OTHER_KINDS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "layer_replication", "target_parameters"),
    *("alora_invocation_tokens", "arrow_config"),
)
REMEDY = "Merge it into the unquantised base with peft's merge_and_unload(), and take that as the base."


def obstacle_in(config: Mapping[str, Any]) -> str | None:
    """Return what makes an adapter of this configuration more than a product of two factors, if anything."""
    if (kind := getattr(kind := config.get("peft_type"), "value", kind)) != "LORA":
        return f"it is of the type {kind}, not LoRA"
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        return f"init_lora_weights={config['init_lora_weights']!r} changed its base"
    return next((f"it has {key}" for key in _OTHER_KINDS if config.get(key)), None)


def obstacle_among(model: Any, layers: Iterable[nn.Module]) -> str | None:
    """Fused losses read the head's weight without calling it, and would miss an overlay."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    is_table = any(layer is head or isinstance(layer, nn.Embedding) for layer in layers)
    return "it has factors for an embedding or the vocabulary head" if is_table else None


def scale_of(config: Mapping[str, Any], layer: str, rank: int) -> float:
    alphas = (config.get("alpha_pattern") or {}).items()
    alpha: float = next((each for key, each in alphas if re.fullmatch(rf"(.*\.)?({key})", layer)), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def as_change(down: Tensor, up: Tensor, scale: float) -> Change:
    return Change(torch.zeros(0, dtype=torch.int32), None, (down.detach(), up.detach().float() * scale))


def _wrappers(model: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_inside = name.startswith(tuple(f"{each}." for each in found))
        if not is_inside and dict(module.named_children()).keys() & {"base_layer", "original_module", "token_adapter"}:
            found[name] = module
    return found


def obstacle_on(model: Any) -> str | None:
    """Return why the adapter that peft has put on this model cannot be taken over, if it cannot."""
    layers = [each for each in _wrappers(model).values() if hasattr(each, "lora_A")]
    if len(model.peft_config) > 1 or any(each.merged or each.disable_adapters for each in layers):
        return "it is merged, disabled or one of several"
    tables = [*layers, *(each.get_base_layer() for each in layers)]
    return obstacle_in(vars(next(iter(model.peft_config.values())))) or obstacle_among(model, tables)


def remove_adapter(model: Any) -> dict[str, Change]:
    """Take peft's layers out of a model, and return what its factors added. What it held whole stays in place."""
    (adapter,), changes = model.peft_config, {}
    for name, module in _wrappers(model).items():
        if adapter in getattr(module, "lora_A", ()):
            factors = module.lora_A[adapter].weight, module.lora_B[adapter].weight
            changes[name], inner = as_change(*factors, module.scaling[adapter]), module.get_base_layer()
        else:
            inner = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            for param in inner.parameters():  # it came from the adapter, not from the base
                vars(param).pop(LOADED, None)
        model.set_submodule(name, inner)
    for attribute in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(attribute, None)
    return changes

"""The quantised models and options that cannot be trained rightly."""

from collections.abc import Collection
from typing import Any

from torch import nn

from memopt_core.optimizers.columns.layout import is_excluded
from memopt_core.optimizers.columns.quantised.layer import deltas_in, sides_of_layer
from memopt_core.options import OptionError

_SKIP = "Leave it unquantised (llm_int8_skip_modules in bitsandbytes)"


def refuse_beside_adapters(model: Any) -> None:
    if hasattr(model, "peft_config") and deltas_in(model):
        raise OptionError("peft's files would leave out the columns that this model has trained. Merge them first.")


def refuse_frozen_adapters(model: nn.Module) -> None:
    if not any(param.requires_grad for param in model.parameters()):
        raise OptionError(
            "This model has a frozen peft adapter, and nothing to train. To go on from an adapter that memopt wrote, "
            "load its base, and resume from the checkpoint or call memopt_core.load_adapter(model, folder)."
        )


def refuse_unreachable(packed: dict[str, nn.Module], trains_all: bool) -> None:
    has_linear = any(map(sides_of_layer, packed.values()))
    for name, module in packed.items():
        if isinstance(module, nn.Embedding):
            if trains_all:
                raise OptionError(f"layers='all' cannot train the quantised {name}. Load it unquantised.")
        elif sides_of_layer(module) is None and (has_linear or "expert" in name.lower()):
            raise OptionError(
                f"{name} is quantised, but belongs to no linear layer, as with stacked experts, so it cannot be "
                f"trained. {_SKIP}, or load the model in bf16."
            )
        elif has_linear and any(param.is_meta for param in module.parameters()):
            raise OptionError(f"{name} is offloaded, and cannot be trained through. Fit the model on its devices.")


def refuse_layers(model: nn.Module, quantised: Collection[nn.Module], options: Any) -> None:
    for name, layer in model.named_modules():
        if layer in quantised and is_excluded(f"{name}.weight", options.exclude_layers):
            raise OptionError(f"exclude_layers names {name}, which is quantised and cannot train densely. {_SKIP}.")
        if hasattr(layer, "quant_storage") and getattr(layer.weight, "quant_state", None) is None:
            raise OptionError(f"{name} is a 4-bit layer with no weights in the checkpoint, and cannot run. {_SKIP}.")
    for name, delta in deltas_in(model).items() if options.rank or options.density else ():
        if len(delta.columns) != options.columns_among(delta.width):
            raise OptionError(
                f"{name} already trains {len(delta.columns)} columns, not {options.columns_among(delta.width)}. "
                "Remove rank or density to go on with those, or load the base again."
            )

"""Which of a quantised model's tensors train: what the options ask for, unless the user has frozen or unfrozen it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from memopt_core._overrides import Overrides
from memopt_core.base.names import names_by_tensor
from memopt_core.base.origin import pretrained_parts
from memopt_core.base.record import TensorRecord, plain_tensors, records_in
from memopt_core.engine.roles import FROZEN_MARK, in_frozen_blocks, was_frozen
from memopt_core.optimizers.columns.quantised.overlay import overlays_in


def _set_flag(weight: Tensor, requires_grad: bool = True) -> Tensor:
    Tensor.requires_grad_(weight, requires_grad)
    setattr(weight, FROZEN_MARK, not requires_grad)
    return weight


def note_freezing(model: nn.Module) -> None:
    """Make bitsandbytes' weights, which never require a gradient, remember from now on that they were frozen."""
    for weight in (each for each in model.parameters() if type(each).__module__.startswith("bitsandbytes")):
        if "requires_grad_" not in vars(kind := type(weight)):
            flag = property(Tensor.requires_grad.__get__, _set_flag)  # type: ignore[arg-type, attr-defined]
            Overrides().set(kind, "requires_grad_", _set_flag).set(kind, "requires_grad", flag)
        setattr(weight, FROZEN_MARK, False)


def plain_parameters(model: nn.Module) -> dict[str, Tensor]:
    tensors = plain_tensors(model).items()
    return {name: each for name, each in tensors if isinstance(each, nn.Parameter) and each.is_floating_point()}


def switches(model: nn.Module, records: Mapping[str, TensorRecord]) -> dict[str, Tensor]:
    """Return the parameter whose `requires_grad` each record is about. Once set up, an overlay stands for its layer."""
    overlays = {f"{name}.weight": overlay.weight for name, overlay in overlays_in(model).items()}
    found = plain_parameters(model) | {
        name: each for name, each in overlays.items() if name in records and records[name].trains is not None
    }
    return {name: param for name, param in found.items() if name in records}


def with_present_flags(model: nn.Module, records: Mapping[str, TensorRecord]) -> dict[str, TensorRecord]:
    """Return the records, with whatever has been frozen or unfrozen since set-up."""
    flags = {name: param.requires_grad for name, param in switches(model, records).items()}
    moved = {name: flag for name, flag in flags.items() if flag != records[name].trains}
    return {**records, **{name: replace(records[name], trains=flag, choice=flag) for name, flag in moved.items()}}


def note_flags(model: nn.Module) -> None:
    """Record that memopt, and not the user, has set the flags as they are."""
    for name, param in switches(model, records := records_in(model)).items():
        records[name].trains = param.requires_grad


def _is_frozen_by_peft(model: nn.Module, params: Mapping[str, Tensor], quantised: Collection[nn.Module]) -> bool:
    """`prepare_model_for_kbit_training` freezes all, and casts to fp32 what was loaded in half precision."""
    if not (unfrozen := [name for name, param in params.items() if param.requires_grad]):
        return True
    plain = plain_parameters(model)
    loaded_in = {getattr(part.config, "dtype", None) for part in pretrained_parts(model).values()}
    is_upcast = loaded_in & {torch.float16, torch.bfloat16} and all(each.itemsize == 4 for each in plain.values())
    if not is_upcast or any(params[name] is not plain.get(name) for name in unfrozen):
        return False
    return in_frozen_blocks(model, quantised, {each: each.requires_grad for each in plain.values()}) == set(quantised)


def note_choices(model: nn.Module, quantised: Collection[nn.Module]) -> None:
    """Record what the user has frozen or unfrozen. To freeze everything is no choice, since nothing would train."""
    params = switches(model, records := records_in(model))
    is_blanket = _is_frozen_by_peft(model, params, quantised)
    for name, param in params.items():
        record = records[name]
        untouched = False if is_blanket else record.trains is not False
        if param.requires_grad != untouched:
            record.choice = param.requires_grad
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if layer in quantised}
    frozen = [name for name, layer in layers.items() if was_frozen(layer)]
    for name in frozen if len(frozen) < len(layers) and not overlays_in(model) else ():
        records[name].choice = False


def set_flags(model: nn.Module, wanted: Collection[str]) -> None:
    """Let these tensors train and freeze the others, except where the user has chosen."""
    records, overlays = records_in(model), overlays_in(model)
    for name, overlay in overlays.items():
        model.get_submodule(name).requires_grad_(False)
        records[f"{name}.weight"].trains = overlay.weight.requires_grad
    params = switches(model, records)
    for param, names in names_by_tensor(params).items():
        choices = (choice for name in names if (choice := records[name].choice) is not None)
        if not param.requires_grad_(next(choices, any(name in wanted for name in names))).requires_grad:
            param.grad = None
    note_flags(model)

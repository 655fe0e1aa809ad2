"""The checkpoint format: what is checked before a load, and the exact copy that follows.

The method and format version stand in every group, because `torch.distributed.checkpoint` keeps
nothing of a state dict but its groups and per-parameter state.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core._logs import logger
from memopt_core.options import Group, OptionError, Options
from memopt_core.state.buffers import State

FORMAT_VERSION = 3
# For each format and method: what an option meant there, where a checkpoint lacks it or holds None.
# Format 3 holds every option of its time, resolved, so changing a default never changes a resumed run.
_ADDED_OPTIONS: dict[str, Group] = {
    "nanoadam": {"decay_selected_only": False, "max_relative_step": 0.0, "skip_zeros": False},
    "adahessian": {"min_curvature": 0.0},
    "column_adam": {"max_relative_step": 1e30, "new_tokens": ()},
    "column_adafactor": {"faint_ratio": 0.0, "new_tokens": ()},
    "stream_adafactor": {"faint_ratio": 0.0, "new_tokens": ()},
}
_IMPLIED_OPTIONS = {(version, name): added for version in (1, 2, 3) for name, added in _ADDED_OPTIONS.items()}
_IMPLIED_OPTIONS[2, "column_adafactor"] = _ADDED_OPTIONS["column_adafactor"] | {"density": 0.05, "layers": "all"}

_SCHEDULED = {"lr", "betas", "total_steps", "warmup_steps"}

PER_PARAMETER_KEYS = {"names": str, "roles": str, "compressed": bool}  # lists beside a group's parameters


class CheckpointError(ValueError):
    """Raised for a checkpoint that does not belong to this optimizer. Nothing has been changed."""


def stamp(method: str) -> dict[str, Any]:
    return {"method": method, "format_version": FORMAT_VERSION}


def damaged(problem: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is damaged, or was converted, or was saved for a model of another dtype: {problem}. "
        "Use an earlier one, or load only the model's weights."
    )


def check_outline(state_dict: Any) -> None:
    """Check a state dict's structure. Every state must belong to a parameter, or it would be dropped silently."""
    groups, states = (
        state_dict.get(key) if isinstance(state_dict, dict) else None for key in ("param_groups", "state")
    )
    if not (isinstance(groups, list | tuple) and isinstance(states, Mapping)):
        raise damaged("it lacks `state` or `param_groups`, so it is no optimizer's state_dict()")
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list | tuple) for group in groups):
        raise damaged("a group lists no parameters")
    keys = [key for group in groups for key in group["params"]]
    if len(set(keys)) != len(keys):
        raise damaged("its groups list a parameter twice")
    if strays := states.keys() - set(keys):
        raise damaged(f"it has state for {min(map(repr, strays))}, which none of its groups lists")


def _check_group(group: Group, schema: type[Options]) -> None:
    for key, kind in PER_PARAMETER_KEYS.items():
        values = group.get(key)
        fits = isinstance(values, list | tuple) and len(values) == len(group["params"])
        if not (fits and all(isinstance(value, kind) for value in group[key])):
            raise damaged(f"a group's `{key}` does not match its parameters")
    try:
        lr = group["lr"]  # a schedule may end a rounding error below zero
        schema.validated({name: group[name] for name in schema.specs()} | {"lr": abs(lr)})
    except (OptionError, TypeError) as error:
        raise damaged(str(error).rstrip(".")) from None


def _with_implied_options(group: Group) -> Group:
    key = group.get("format_version"), group.get("method")
    implied = next((dict(options) for known, options in _IMPLIED_OPTIONS.items() if known == key), {})
    if group.get("rank"):  # it takes the place of `density`
        implied.pop("density", None)
    return group | {name: value for name, value in implied.items() if group.get(name) is None}


def upgraded(state_dict: dict[str, Any], schema: type[Options]) -> dict[str, Any]:
    """Give each group the options that its run had. Only one that no table knows takes its present default."""
    defaults = {name: spec.default for name, spec in schema.specs().items()}
    return state_dict | {
        "param_groups": [defaults | _with_implied_options(each) for each in state_dict["param_groups"]]
    }


def check_groups(saved: Sequence[Group], current: Sequence[Group], method: str, schema: type[Options]) -> None:
    for group in saved:
        if group.get("method") != method:
            writer = group.get("method", "an optimizer from another library")
            raise CheckpointError(
                f"This checkpoint was written by {writer}, not {method}. Resume with that optimizer, "
                "or load only the model's weights."
            )
        if not isinstance(group.get("format_version"), int):
            raise damaged("it has no format_version")
        if group["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"This checkpoint has format {group['format_version']}, and this memopt reads up to "
                f"{FORMAT_VERSION}. Upgrade memopt."
            )
        _check_group(group, schema)
    sizes = [[len(group["params"]) for group in groups] for groups in (saved, current)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"This checkpoint has groups of {sizes[0]} parameters, and the optimizer {sizes[1]}. "
            "Build the model and the groups as they were when it was saved."
        )
    names = [[name for group in groups for name in group["names"]] for groups in (saved, current)]
    if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
        raise CheckpointError("This checkpoint has the same parameters in another order. Pass them as before.")


def _as_tuple(value: object) -> object:
    """Turn a list back into a tuple, since the checkpointer may have done the reverse."""
    return tuple(value) if isinstance(value, list) else value


def resumed_groups(saved: Sequence[Group], current: Sequence[Group], schema: type[Options]) -> list[Group]:
    """Merge the groups. The saved options win, as in torch, except for those that say how this process runs."""
    specs, pairs = schema.specs(), list(zip(saved, map(schema.resolved, current), strict=True))
    replaced = {
        f"{name}={old[name]!r} (not {new[name]!r})"
        for old, new in pairs
        for name, spec in specs.items()
        if spec.saved and name not in _SCHEDULED and _as_tuple(old[name]) != _as_tuple(new[name])
    }
    if replaced:
        logger.warning("Resuming with the checkpoint's options: %s.", ", ".join(sorted(replaced)))
    own = [name for name, spec in specs.items() if not spec.saved]
    return [old | stamp(old["method"]) | {name: new[name] for name in own} for old, new in pairs]


def check_shape(label: str, state: State, param: Tensor) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("shape"), list | tuple):
        raise damaged(f"the state of {label} has no shape")
    if tuple(state["shape"]) != param.shape:
        raise CheckpointError(
            f"The state of {label} is for shape {tuple(state['shape'])}, but the parameter has "
            f"{tuple(param.shape)}. Use the model that the state was made for, or a new optimizer."
        )


def copied_to(state: Mapping[str, Any], device: torch.device, share: bool = False) -> State:
    """Copy a state to `device` in the same dtypes: torch's own loader would cast indices to the parameter's dtype.

    With `share`, a tensor that is already fit for use is taken as it is.
    """
    return {
        name: value.detach().to(device, copy=not share, memory_format=torch.contiguous_format).contiguous()
        if isinstance(value, Tensor)
        else value
        for name, value in state.items()
    }

"""Importing this makes timm's `create_optimizer_v2` and `--opt NAME` build memopt's optimizers.

timm looks up only what follows a name's last underscore, so it would otherwise build Adam for `column_adam`.
"""

from functools import partial
from itertools import repeat
from typing import Any

from torch import nn

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import Entry, Original, Overrides, announce_summary, described_groups
from memopt_integrations._extras import needs_extra

with needs_extra("timm"):
    from timm.optim import OptimInfo, OptimizerRegistry, _optim_factory
    from timm.scheduler.scheduler import Scheduler

__all__: list[str] = []

# timm's schedulers multiply a group's rate by its `lr_scale`, which is also an option of the column methods.
_LAYER_DECAY = "layer_decay_factor"


def _build(entry: Entry, model: nn.Module | None, params: Any, **options: Any) -> Any:
    params = list(params)
    if entry.takes("lr_scale") and params and isinstance(params[0], dict):
        params = [{_LAYER_DECAY if key == "lr_scale" else key: group[key] for key in group} for group in params]
    if model is None:
        return entry.optimizer(params, **entry.options_for(None, options))
    optimizer = entry.optimizer(described_groups(params, model), **entry.options_for(model, options))
    optimizer.attach(model)
    announce_summary(optimizer)
    return optimizer


def _info(entry: Entry, name: str, build: Any) -> Any:
    takes = {f"has_{option}": entry.takes(option) for option in ("eps", "momentum", "betas")}
    return OptimInfo(name, build, entry.purpose, **takes)


def _create_optimizer(
    original: Original, registry: Any, model_or_params: Any, opt: str, *args: Any, **kwargs: Any
) -> Any:
    """Have timm make the groups and the arguments, through a registry of its own with a name that it cannot split."""
    name = next((name for name in _NAMES if f"_{opt.lower()}".endswith(f"_{name}")), None)
    if name is None:
        return original(registry, model_or_params, opt, *args, **kwargs)
    entry = REGISTRY[name]
    if name != opt.lower():
        raise OptionError(f"{name} cannot run inside timm's wrappers, as {opt!r} asks. Use {name!r}.")
    if entry.local:
        raise OptionError(f"{name} must own the exchange between workers, and timm's DDP does. Use create_optimizer().")
    model = model_or_params if isinstance(model_or_params, nn.Module) else None
    (own := OptimizerRegistry()).register(_info(entry, "memopt", partial(_build, entry, model)))
    return original(own, model_or_params, "memopt", *args, **kwargs)


def _update_groups(original: Original, scheduler: Any, values: Any) -> None:
    groups = scheduler.optimizer.param_groups
    if (entry := REGISTRY.get(groups[0].get("method"))) is None or not entry.takes("lr_scale"):
        original(scheduler, values)
        return
    for group, value in zip(groups, values if isinstance(values, list | tuple) else repeat(values), strict=False):
        group[scheduler.param_group_field] = value * group.get(_LAYER_DECAY, 1)


def _register() -> list[str]:
    """Register the names that timm lacks: its own `adahessian` stays."""
    registry = _optim_factory.default_registry
    names = [name for name in REGISTRY if name not in registry.list_optimizers()]
    for name in names:
        registry.register(_info(REGISTRY[name], name, partial(_build, REGISTRY[name], None)))
    Overrides().add(OptimizerRegistry, "create_optimizer", _create_optimizer).add(
        Scheduler, "update_groups", _update_groups
    )
    return names


_NAMES = _register()

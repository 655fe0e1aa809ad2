"""The reference of preference tuning and RL: a frozen copy of a model, which holds only what training changes."""

import copy
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from memopt_core._compat import never_compiled
from memopt_core._overrides import Overrides
from memopt_core.base.checksum import checksum
from memopt_core.base.origin import has_values
from memopt_core.binding.changes import before_new_entries_change
from memopt_core.optimizers.columns.quantised.overlay import CHILD, overlays_in, whole_modules
from memopt_core.optimizers.columns.selection import ColumnOptions
from memopt_core.options import Options

SHARING = "memopt_sharing"  # the attribute of a reference that shares matrices

_CHECK_EVERY = 64  # forward passes in a run
_WIDE = 4096
_ALIVE: "weakref.WeakSet[Sharing]" = weakref.WeakSet()

Shared = Literal["nothing", "frozen", "all"]


def changes_few_columns(options: Options) -> bool:
    """Return whether a method leaves most of each matrix as it is, so that a reference is worth sharing."""
    is_fixed = isinstance(options, ColumnOptions) and not getattr(options, "interval", 0)
    return is_fixed and 2 * options.columns_among(_WIDE) < _WIDE  # type: ignore[attr-defined]


class _FirstValues(nn.Module):
    """A parametrization that gives a shared matrix as it was, from its present values and the lines that were kept."""

    def __init__(self, name: str, shared: Tensor) -> None:
        super().__init__()
        self.name, self._shared, self._checksum = name, [shared], checksum(shared)  # a list, or it would be registered
        self._lines: list[tuple[int, Tensor, Tensor]] = []  # each an axis, indices along it, and their first values
        self._whole: Tensor | None = None  # in place of those, or on the host until they are known
        self._is_apart = False

    def _patched(self, now: Tensor) -> Tensor:
        first = now.clone() if self._lines else now
        for axis, indices, values in reversed(self._lines):  # where two cross, the earlier has the first values
            first.index_copy_(axis, indices.to(now.device), values.to(now))
        return first

    def forward(self, now: Tensor) -> Tensor:
        return self._patched(now) if self._whole is None else self._whole.to(now)

    def is_intact(self) -> bool:
        return self._whole is not None or checksum(self._patched(self._shared[0])) == self._checksum

    def share(self, param: Tensor) -> None:
        """Share the parameter's memory again, if a framework has moved one of the two and left the values alone."""
        own, now = self._shared[0], param.data
        is_moved = own.data_ptr() != now.data_ptr() and (own.shape, own.dtype) == (now.shape, now.dtype)
        if is_moved and has_values(now) and checksum(self._patched(now)) == self._checksum:
            own.data = now

    def set_aside(self) -> None:
        if self._whole is None:
            self._whole = self._patched(self._shared[0]).to("cpu", copy=True)

    def take_back(self) -> None:
        """Drop what was set aside, if the shared matrix and the lines give it again."""
        if self._whole is not None and not self._is_apart:
            whole, self._whole = self._whole, None
            self._whole = None if self.is_intact() else whole

    def keep(self, marks: Tensor, is_in_use: bool) -> None:
        """Keep the marked entries' first values: as lines if they are few, or else all, on the host unless in use."""
        if self._is_apart:
            return
        source, rest = self._shared[0] if self._whole is None else self._whole, marks.clone()
        for axis in (axis for axis, size in enumerate(marks.shape) if size > 1):
            indices = marks.movedim(axis, 0).flatten(1).all(1).nonzero().flatten()
            rest.index_fill_(axis, indices, False)
            for known in (each for along, each, _ in self._lines if along == axis):
                indices = indices[~torch.isin(indices, known.cpu())]
            if len(indices):
                values = source.index_select(axis, indices.to(source.device))
                self._lines.append((axis, indices.to(device := self._shared[0].device), values.to(device)))
        self.take_back()
        is_most = 2 * sum(values.numel() for *_, values in self._lines) > source.numel()
        if self._whole is not None or is_most or rest.any():
            first = self(now := self._shared[0])
            self._whole = first.to(now.device if is_in_use else "cpu", copy=first is now)
            self._lines, self._is_apart = [], True


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


class Sharing:
    """The matrices that one reference shares with its model. Whatever is about to change them must say so here."""

    def __init__(self, first: dict[Tensor, _FirstValues]) -> None:
        self._first, self._passes = first, -1  # counted only in a run
        _ALIVE.add(self)

    @staticmethod
    def with_model(model: nn.Module) -> list["Sharing"]:
        if _ALIVE:
            gc.collect()  # a trainer that its script has dropped lives on in cycles
        return [each for each in _ALIVE if not each._first.keys().isdisjoint(model.parameters())]

    @never_compiled
    def __call__(self, reference: nn.Module, args: Any) -> None:
        """Check, before a forward pass, that nothing has changed the matrices unannounced."""
        if self._passes < 0 or not self._passes % _CHECK_EVERY:
            for first in (each for each in self._first.values() if not each.is_intact()):
                raise RuntimeError(
                    f"Something other than a Trainer has changed {first.name} since the trainer was built, and its "
                    "reference shares that weight. Build the trainer after the change, or pass a ref_model."
                )
        self._passes += self._passes >= 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Hold the first values on the host while a checkpoint loads, and until its run's columns are known."""
        for first in self._first.values():
            first.set_aside()
        try:
            yield
        finally:
            for first in self._first.values():
                first.take_back()

    @contextmanager
    def following(self, optimizer: Any, is_in_use: bool) -> Iterator[None]:
        """Keep the first values of whatever this optimizer changes, in a run that uses this reference or not."""

        def keep(param: Tensor, marks: Tensor) -> None:
            if param in self._first:
                self._first[param].keep(marks, is_in_use)

        for param, first in self._first.items():
            first.share(param)
        with Overrides() as overrides:
            self._passes = 0
            overrides.on_removal(lambda: setattr(self, "_passes", -1))
            if issubclass(getattr(optimizer, "schema", object), ColumnOptions):
                overrides.on_removal(before_new_entries_change(optimizer, keep).remove)
            else:
                for param in (each for group in optimizer.param_groups for each in group["params"]):
                    keep(param, torch.tensor(True)) if param.requires_grad else None
            yield


def _under_own_names(model: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.endswith(".original")]:
        path, _, name = key.removesuffix(".original").rpartition(".parametrizations.")
        if isinstance(model.get_submodule(key.removeprefix(prefix).removesuffix("original") + "0"), _FirstValues):
            state[f"{path}.{name}"] = getattr(model.get_submodule(path.removeprefix(prefix)), name).detach()
            del state[key]


def frozen_copy(model: nn.Module, shared: Shared) -> nn.Module:
    """Return a copy of the model that does not train. It shares the quantised weights, and the `shared` matrices."""
    overlays = {param for each in overlays_in(model).values() for param in each.parameters()}
    derived = {
        p for each in model.modules() if isinstance(each, parametrize.ParametrizationList) for p in each.parameters()
    }
    memo: dict[int, Any] = {}
    first: dict[Tensor, _FirstValues] = {}
    for name, param in model.named_parameters():
        is_plain = param.dim() > 1 and param not in overlays and param not in derived
        if param.dim() and not has_values(param):
            memo[id(param)] = param
        elif is_plain and (shared == "all" or (shared == "frozen" and not param.requires_grad)):
            memo[id(param)] = nn.Parameter(param.data, False)
            first[param] = _FirstValues(name, memo[id(param)])
        else:
            memo[id(param)] = nn.Parameter(param.detach().clone(), False)
    for module in whole_modules(model).values():  # batch normalisation's statistics change too
        memo |= {id(buffer): buffer.clone() for buffer in module.buffers()}
    with _SharingTensors():
        twin = copy.deepcopy(model, memo)
    for name, overlay in overlays_in(twin).items():
        if not (overlay.earlier_rank or overlay.weight.any()):
            setattr(twin.get_submodule(name), CHILD, None)
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False):
            if param in first:
                parametrize.register_parametrization(twin.get_submodule(path), name, first[param], unsafe=True)
    if first:
        twin.register_forward_pre_hook(sharing := Sharing(first))
        twin.register_state_dict_post_hook(_under_own_names)
        vars(twin)[SHARING] = sharing
    return twin.eval()

"""The base of methods that read only a selection of each gradient."""

from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base import MemoptOptimizer
from memopt_core.compact import guards
from memopt_core.compact.buffers import CompactGradients
from memopt_core.compact.layers import route_layers
from memopt_core.distributed.averaging import average_, broadcast_, world_size
from memopt_core.distributed.shards import is_sharded
from memopt_core.grouping import Group
from memopt_core.kernels import Kernels
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import Selection
from memopt_core.member import Member
from memopt_core.options import OptionError, OptionsT
from memopt_core.scaler import show_to_scalers
from memopt_core.state import flat


class SelectingOptimizer(MemoptOptimizer[OptionsT]):
    """Its schema has a `compact_grads` option."""

    def _selection_for(self, member: Member[OptionsT], step: int) -> Selection:
        """The selection that this step will use. It leaves the state alone: the step may yet be skipped."""
        raise NotImplementedError

    def _slots(self, member: Member[OptionsT]) -> int:
        """How many entries are selected."""
        raise NotImplementedError

    def declared_compact_bytes(self, member: Member[OptionsT]) -> int:
        """What the gradient takes with `compact_grads`."""
        if not member.compressed:
            return self.declared_gradient_bytes(member)
        return self._slots(member) * compute_dtype(member.param.dtype).itemsize

    def compact_obstacle(self) -> str | None:
        """Why compact gradients cannot be right here, if they cannot."""
        if any(is_sharded(param) for group in self.param_groups for param in group["params"]):
            return "FSDP2 reduces dense gradients itself"
        return None

    @property
    def needs_adapter(self) -> bool:
        return bool(self.defaults["compact_grads"])

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._compact = CompactGradients(self._choose)
        self._places: dict[Tensor, tuple[int, int, int]] = {}

    def _refuse_obstacle(self) -> None:
        if obstacle := self.compact_obstacle():
            raise OptionError(f"compact_grads=True cannot be right here: {obstacle}. Set compact_grads=False.")

    def _watch_new_parameters(self) -> None:
        if not self.defaults["compact_grads"]:
            return
        self._refuse_obstacle()
        guards.install()
        show_to_scalers(self)
        index = 0
        for group_index, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                plain = type(param) in (nn.Parameter, Tensor) or param.requires_grad  # unlike quantised weights
                if group["compressed"][position] and plain and param.is_floating_point() and param not in self._places:
                    self._places[param] = group_index, position, index
                    self._compact.watch(param)
                index += 1

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._watch_new_parameters()

    def _set_compact_grads(self, enabled: bool) -> None:
        for group in (self.defaults, *self.param_groups):
            group["compact_grads"] = enabled

    def attach(self, model: nn.Module) -> None:
        route_layers(model, self._compact)

    def use_compact_grads(self, model: nn.Module) -> None:
        """Turn `compact_grads` on, between steps."""
        self._refuse_obstacle()
        self.remove_hooks()
        self._set_compact_grads(True)
        self._watch_new_parameters()
        self.attach(model)

    def remove_hooks(self) -> None:
        """Turn `compact_grads` off, between steps, and leave the model as it was before."""
        self._compact.release()
        self._places.clear()
        self._set_compact_grads(False)

    def compact_parameters(self) -> list[Tensor]:
        return list(self._places)

    def start_replicas(self) -> None:
        """Take over from DDP: make the ranks' sparse weights equal now, and average their buffers from now on."""
        broadcast_([param for param in self._places if param.requires_grad], self.process_group)
        self._compact.is_replicated = True

    def _average_buffers(self) -> None:
        """Equal weights give equal selections, so only the values travel. It runs once for each step."""
        compact = self._compact
        if not compact.is_replicated or compact.is_averaged:
            return
        params = [param for param in self._places if param.requires_grad]
        missing = [param not in compact.pending for param in params]
        unused = params[0].new_zeros(len(params), dtype=torch.float32)
        for place in compress(range(len(params)), missing):
            unused[place] = 1
        average_([unused, *(compact.buffer(param).values for param in params)], self.process_group)
        if any(missing):  # only then does the host need the answer
            for param in compress(params, (unused == 1).tolist()):
                del compact.pending[param]
        compact.is_averaged = True

    def _choose(self, param: Tensor) -> tuple[Selection, Kernels]:
        if self.replicated and not self._compact.is_replicated and world_size(self.process_group) > 1:
            raise OptionError(
                "With several processes, compact gradients would not be synchronised. Wrap the model with "
                "memopt_core.wrap_ddp(model, optimizer), or set optimizer.replicated = False if each trains alone."
            )
        group_index, position, index = self._places[param]
        group = self.param_groups[group_index]
        options, state = self.schema.of_group(group), self.state.get(param, {})
        member = Member(param, index, group["names"][position], True, group, options, state)
        self._prepare(member)
        return self._selection_for(member, member.steps_taken + 1), self._kernels(member)

    def _has_gradient(self, param: Tensor) -> bool:
        return param.grad is not None or param in self._compact.pending

    def _collect(self) -> None:
        for param in self._places:
            if param.grad is not None:  # assigned by hand
                self._compact.absorb(param)
        self._average_buffers()

    def _stepping_members(self) -> list[Member[OptionsT]]:
        self._collect()
        return super()._stepping_members()

    def _held_gradients(self) -> Iterator[Tensor]:
        self._collect()
        return (gradient.values for gradient in self._compact.pending.values())

    def gradients(self) -> Iterator[Tensor]:
        return chain(self._dense_gradients(), self._held_gradients())

    def before_unscaling(self) -> Iterable[Tensor]:
        held = super().before_unscaling()
        self._compact.mark_spent()
        return held

    def _selected_gradient(self, member: Member[OptionsT], step: int) -> tuple[Tensor, Selection]:
        """The flat gradient, with an entry per slot or per weight, and the selection for this step."""
        if (compact := self._compact.pending.get(member.param)) is not None:
            return compact.values, compact.selection
        return flat(member.grad), self._selection_for(member, step)

    def _applied_gradient(self, member: Member[OptionsT]) -> Tensor:
        if not member.compressed:
            return member.grad
        grad, selection = self._selected_gradient(member, member.steps_taken + 1)
        if len(grad) == selection.layout.count:
            return grad
        values = grad.new_zeros(selection.layout.count, dtype=compute_dtype(grad.dtype))
        self._kernels(member).gather_add(values, grad, selection)
        return values

    def discard_held_gradients(self) -> None:
        self._compact.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs for a copy, and after a load, whose groups may make other parameters sparse."""
        super().__setstate__(state)
        self._compact.clear()
        for member in self.members():
            if not member.compressed and member.param in self._places:
                del self._places[member.param]
                self._compact.unwatch(member.param)
        self._watch_new_parameters()

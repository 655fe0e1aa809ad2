"""The base of methods that estimate the Hessian's diagonal as `z∘(H·z)`."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base import MemoptOptimizer
from memopt_core.distributed.averaging import average_, world_size
from memopt_core.grouping import Group
from memopt_core.hessian import passes
from memopt_core.hessian.attention import plain_attention, use_plain_attention
from memopt_core.hooks import HookSet, never_compiled
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import PROBE_STREAM, noise_key
from memopt_core.member import Member
from memopt_core.options import OptionsT
from memopt_core.scaler import show_to_scalers


class ProbingOptimizer(MemoptOptimizer[OptionsT]):
    """The signed estimates are summed, averaged over ranks and scaled exactly as the gradients are."""

    def _estimates_next(self, member: Member[OptionsT]) -> bool:
        raise NotImplementedError

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._estimates: dict[Tensor, Tensor] = {}
        self._unprobed: set[Tensor] = set()  # got a gradient from a plain backward pass
        self._probing = self._settled = self._spent = False
        self._gradient_hooks, self._model_hooks = HookSet(), HookSet()
        show_to_scalers(self)

    @property
    def needs_adapter(self) -> bool:
        return True

    def sharding_obstacle(self, member: Member[OptionsT]) -> str | None:
        return "FSDP2 gives no second derivatives; use DDP, or ldadamw"

    def _watch_parameters(self) -> None:
        self._gradient_hooks.remove()
        note = weakref.WeakMethod(self._note_gradient)
        for member in self.members():
            if member.param.requires_grad:
                self._gradient_hooks.after_accumulation(
                    member.param, lambda param: (method := note()) and method(param)
                )

    def _note_gradient(self, param: Tensor) -> None:
        if not self._probing and not torch.is_grad_enabled():
            self._unprobed.add(param)

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._watch_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.discard_held_gradients()
        self._watch_parameters()

    def attach(self, model: nn.Module) -> None:
        self._model_hooks.remove()
        use_plain_attention(model, self._model_hooks)

    def remove_hooks(self) -> None:
        self._gradient_hooks.remove()
        self._model_hooks.remove()

    def _due(self) -> list[Member[OptionsT]]:
        return [member for member in self.members() if member.param.requires_grad and self._estimates_next(member)]

    def _probe(self, member: Member[OptionsT]) -> Tensor:
        probe = member.param.new_empty(member.param.shape)
        key = noise_key(member.options.seed, member.steps_taken + 1, member.index) ^ PROBE_STREAM
        self._kernels(member).fill_signs(probe.view(-1), key)
        return probe

    def _estimate_of(self, param: Tensor) -> Tensor:
        if param not in self._estimates:
            self._estimates[param] = param.new_zeros(param.shape, dtype=compute_dtype(param.dtype))
        return self._estimates[param]

    def _add_estimates(self, grads: Mapping[Tensor, Tensor], loss: Tensor | None = None) -> None:
        probed = [member for member in self._due() if member.param in grads and not grads[member.param].is_sparse]
        probes = {member.param: self._probe(member) for member in probed}
        with plain_attention():
            products = passes.hessian_products(grads, probes, loss)
        for (param, probe), product in zip(probes.items(), products, strict=True):
            if product is None:
                self._estimate_of(param)
            elif param not in self._estimates and probe.dtype == compute_dtype(probe.dtype):
                self._estimates[param] = probe.mul_(product)
            else:
                self._estimate_of(param).addcmul_(probe, product)

    @never_compiled
    def backward(self, loss: Tensor) -> None:
        if self._spent or next(self.gradients(), None) is None:  # a skipped step, or `model.zero_grad()`
            self.discard_held_gradients()
        leaves = passes.leaves_of(loss)
        self._probing, self._settled = True, False
        try:
            with plain_attention():  # activation checkpointing runs the forward pass again in here
                if {member.param for member in self._due()}.isdisjoint(leaves):
                    loss.backward()
                    return
                grads = passes.gradients_with_graph(loss, leaves)
            self._add_estimates(grads, loss)
            # An ordinary accumulation, which is what DDP listens for.
            torch.autograd.backward(list(grads), [grad.detach() for grad in grads.values()])
        finally:
            self._probing = False

    def _take_graphs(self, grads: Mapping[Tensor, Tensor]) -> None:
        """Estimate from gradients that the user computed with `create_graph=True`."""
        if any(grad.requires_grad for grad in grads.values()):
            with torch.enable_grad():
                self._add_estimates(grads)
            self._unprobed.clear()
            for param, grad in grads.items():
                param.grad = (grad if param.grad is None else param.grad).detach()

    def _settle(self) -> None:
        """Complete this step's estimates, once."""
        if self._settled:
            return
        self._take_graphs({member.param: member.grad for member in self.members() if member.param.grad is not None})
        due = [member for member in self._due() if member.param.grad is not None]
        if due and (not self._estimates or any(member.param in self._unprobed for member in due)):
            raise RuntimeError(
                "AdaHessian needs second derivatives, and a plain loss.backward() gives none. "
                "Call optimizer.backward(loss) instead, for every micro-batch."
            )
        if self.replicated and world_size(self.process_group) > 1:
            average_([self._estimate_of(member.param) for member in self._due()], self.process_group)
        self._settled = bool(due)

    def _held_gradients(self) -> Iterator[Tensor]:
        self._settle()
        return iter(self._estimates.values())

    def before_unscaling(self) -> Iterable[Tensor]:
        held = super().before_unscaling()
        self._spent = True
        return held

    def _stepping_members(self) -> list[Member[OptionsT]]:
        members = super()._stepping_members()
        self._settle()
        return members

    def discard_held_gradients(self) -> None:
        self._estimates.clear()
        self._unprobed.clear()
        self._settled = self._spent = False

    def step(
        self, closure: Callable[[], Any] | Sequence[Any] | None = None, gradsH: Sequence[Any] | None = None
    ) -> Any:
        """`gradsH`, which may come first as in the authors' code, holds each parameter's gradient with its graph."""
        if closure is not None and not callable(closure):
            closure, gradsH = None, closure
        if gradsH is not None and not self._settled:
            grads, params = list(gradsH), [member.param for member in self.members()]
            params = params if len(grads) == len(params) else [param for param in params if param.requires_grad]
            if len(grads) != len(params):
                raise ValueError(f"gradsH has {len(grads)} gradients for {len(params)} trainable parameters.")
            self._take_graphs({param: grad for param, grad in zip(params, grads, strict=True) if torch.is_tensor(grad)})
        return self._run_step(closure)

"""The store of methods that estimate the Hessian's diagonal as `z∘(H·z)`."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._compat import never_compiled, version
from memopt_core.distributed.averaging import average_, world_size
from memopt_core.gradients.hooks import HookSet, weakly
from memopt_core.gradients.second_order import (
    gradients_with_graph,
    hessian_products,
    leaves_of,
    plain_attention,
    use_plain_attention,
)
from memopt_core.gradients.store import GradientStore, Limits
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import PROBE_STREAM, noise_key
from memopt_core.state.member import Member, Members, Owner


def _probe(member: Member[Any]) -> Tensor:
    probe = member.param.new_empty(member.param.shape)
    key = noise_key(member.options.seed, member.steps_taken + 1, member.index) ^ PROBE_STREAM
    member.kernels.fill_signs(probe.view(-1), key)
    return probe


class ProbedStore(GradientStore):
    """Holds the signed estimates, and sums, averages and scales them exactly as it does the gradients."""

    def __init__(self, owner: Owner, estimates_next: Callable[[Member[Any]], bool]) -> None:
        super().__init__(owner)
        self._estimates_next = estimates_next
        self._estimates: dict[Tensor, Tensor] = {}
        self._unprobed: set[Tensor] = set()  # got a gradient from a plain backward pass
        self._versions: dict[Tensor, int] = {}  # of each gradient, as our latest pass left it
        self._expected: Container[Tensor] = ()  # to get a gradient from our own running pass
        self._has_probed = self._settled = False
        self._gradient_hooks, self._model_hooks = HookSet(), HookSet()

    @property
    def limits(self) -> Limits:
        obstacle = "FSDP2 gives no second derivatives; use DDP, or ldadamw"
        return Limits(sharding=obstacle, needs_integration=True, talks_to_replicas=True)

    def _note_gradient(self, param: Tensor) -> None:
        if param not in self._expected and not torch.is_grad_enabled():
            self._unprobed.add(param)

    def admit(self, members: Members) -> None:
        for member in members:
            self._gradient_hooks.after_accumulation(member.param, weakly(self._note_gradient))

    def restart(self) -> None:
        self.discard_held_gradients()
        self._gradient_hooks.remove()
        self.admit(list(self.owner.members()))

    def attach(self, model: nn.Module) -> None:
        self._model_hooks.remove()
        use_plain_attention(model, self._model_hooks)

    def remove_hooks(self) -> None:
        self._gradient_hooks.remove()
        self._model_hooks.remove()

    def _due(self) -> list[Member[Any]]:
        return [each for each in self.owner.members() if each.param.requires_grad and self._estimates_next(each)]

    def estimate_of(self, param: Tensor) -> Tensor:
        if param not in self._estimates:
            self._estimates[param] = param.new_zeros(param.shape, dtype=compute_dtype(param.dtype))
        return self._estimates[param]

    def _add_estimates(self, grads: Mapping[Tensor, Tensor], loss: Tensor | None = None) -> None:
        probed = [member for member in self._due() if member.param in grads and not grads[member.param].is_sparse]
        probes = {member.param: _probe(member) for member in probed}
        with plain_attention():
            products = hessian_products(grads, probes, loss)
        for (param, probe), product in zip(probes.items(), products, strict=True):
            if product is None:
                self.estimate_of(param)
            elif param not in self._estimates and probe.dtype == compute_dtype(probe.dtype):
                self._estimates[param] = probe.mul_(product)
            else:
                self.estimate_of(param).addcmul_(probe, product)

    def _follow_clearing(self) -> None:
        """Drop each estimate whose gradient has been cleared, since `model.zero_grad()` cannot reach it."""
        for param in {*self._estimates, *self._unprobed}:
            grad = param.grad
            changed = grad is not None and param in self._versions and version(grad) != self._versions[param]
            if grad is None or (changed and not grad.any()):
                self._estimates.pop(param, None)
                self._unprobed.discard(param)

    @never_compiled
    def backward(self, loss: Tensor) -> None:
        self._follow_clearing()
        leaves = leaves_of(loss)
        self._has_probed, self._settled = True, False
        try:
            with plain_attention():  # activation checkpointing runs the forward pass again in here
                if {member.param for member in self._due()}.isdisjoint(leaves):
                    self._expected = set(leaves)
                    loss.backward()
                    return
                grads = gradients_with_graph(loss, leaves)
            self._add_estimates(grads, loss)
            # An ordinary accumulation, which is what DDP listens for.
            self._expected = grads
            torch.autograd.backward(list(grads), [grad.detach() for grad in grads.values()])
            if self.replicas is not None and self.replicas.is_wanted:
                self.replicas.complete()
        finally:
            self._expected = ()
            self._versions = {param: version(param.grad) for param in self._estimates if param.grad is not None}

    def take_graphs(self, grads: Mapping[Tensor, Tensor]) -> None:
        """Estimate from gradients that the user computed with `create_graph=True`."""
        if not self._settled and any(grad.requires_grad for grad in grads.values()):
            with torch.enable_grad():
                self._add_estimates(grads)
            self._unprobed.clear()
            self._has_probed = True
            for param, grad in grads.items():
                param.grad = (grad if param.grad is None else param.grad).detach()

    def collect(self) -> None:
        """Complete this step's estimates, once."""
        super().collect()
        if self._settled:
            return
        self.take_graphs({each.param: each.grad for each in self.owner.members() if each.param.grad is not None})
        # Under DDP, each rank has a gradient for whatever any of them used.
        due = [member.param for member in self._due() if member.param.grad is not None]
        if due and not (self._has_probed and self._unprobed.isdisjoint(due)):
            for param in due:  # a gradient that cannot be used at all is the better explanation
                self.owner.checked_member(param)
            raise RuntimeError(
                "AdaHessian needs second derivatives, and a plain loss.backward() gives none. "
                "Call optimizer.backward(loss) instead, for every micro-batch, or have a MemoptCallback do so. "
                "Use no loss that runs backward passes of its own, as sentence-transformers' cached ones do."
            )
        if self.owner.replicated and world_size(self.owner.process_group) > 1:
            average_([self.estimate_of(member.param) for member in self._due()], self.owner.process_group)
        self._settled = bool(due)

    def before_clipping(self) -> None:
        self.collect()

    def prepare(self, members: Members) -> None:
        super().prepare(members)
        for member in members:
            estimate = self._estimates.get(member.param)
            if estimate is not None and (estimate.shape, estimate.device) != (member.param.shape, member.param.device):
                raise ValueError(f"{member.label} was resized or moved after its backward pass. Call zero_grad().")

    def held_gradients(self) -> Iterable[Tensor]:
        self.collect()
        return list(self._estimates.values())

    def end(self, members: Members) -> None:
        super().end(members)
        self.discard_held_gradients()

    def discard_held_gradients(self) -> None:
        self._estimates.clear()
        self._unprobed.clear()
        self._versions.clear()
        self._has_probed = self._settled = False

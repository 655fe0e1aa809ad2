"""The store that applies every micro-batch's gradient during its own backward pass, in place of accumulating."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core._compat import never_compiled
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.hooks import weakly
from memopt_core.gradients.release import Receipt, ReleasedGradient, ReleasingStore, receipt_of
from memopt_core.gradients.scaling import running_loss_scale
from memopt_core.gradients.selection import Selector
from memopt_core.gradients.store import Limits
from memopt_core.gradients.virtual import Shortcuts, aten, foreach_on_scalable, on_scalable, one_by_one
from memopt_core.kernels.interface import compute_dtype
from memopt_core.state.member import Member, Members, Owner
from memopt_core.stats.norms import norms_of
from memopt_core.stats.recording import Observer, Record

_CAUSE = "stream_adafactor applies each gradient during its backward pass"
_STRAY = (
    "A backward pass ran outside training, as for a saliency map. stream_adafactor has not applied it, and has dropped "
    "its weights' gradients. Use torch.autograd.grad() to read gradients."
)
_IN_EVAL_MODE = (
    "The model trains in eval mode, so stream_adafactor applies every backward pass, even one for a saliency map. Call "
    "model.train() before training, or run the training passes with optimizer.backward(loss)."
)


def _unchanged(operation: Any, grad: Any, *args: Any) -> Any:
    return grad


def _multiplied(operation: Any, grad: Any, factor: Any) -> Any:
    """Scale the norm. Multiplying by zero is meant to hold the weight still, so it counts as clearing."""
    return grad.zero_() if not isinstance(factor, Tensor) and factor == 0 else on_scalable(operation, grad, factor)


class StreamedGradient(ReleasedGradient):
    """A released gradient that accepts clipping and unscaling, which change only its norm."""

    kind = "a streamed gradient"
    remedy = (
        f"{_CAUSE}, and keeps only the norm. To read gradients, use torch.autograd.grad(). If another optimizer has "
        "taken over, call remove_hooks() on this one."
    )
    shortcuts: ClassVar[Shortcuts] = {
        **dict.fromkeys(_compat.FOREACH_IN_PLACE, foreach_on_scalable),
        **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar), _multiplied),
        **dict.fromkeys((aten.div_.Tensor, aten.div_.Scalar), on_scalable),
        **dict.fromkeys((aten.clamp_.default, aten.clamp_min_.default, aten.clamp_max_.default), _unchanged),
        **dict.fromkeys((_compat.FOREACH_CLAMP_MIN, _compat.FOREACH_CLAMP_MAX), one_by_one(lambda *_: None)),
        **ReleasedGradient.shortcuts,
    }


class StreamedPass(NamedTuple):
    """What a rule must know about the gradient that it is about to apply."""

    number: int  # how many of this step's came before
    loss_scale: float
    norms: Tensor  # for each matrix, the root of this step's summed squared norms; the rule adds to it
    tally: Tensor  # for each matrix, how many gradients it has had, clipped and skipped; the rule adds to it


class StreamingStore(ReleasingStore, Observer):
    """Takes up to `accumulation_steps` passes in each step. Dense parameters accumulate as usual."""

    storage, setting = "stream", "stream_adafactor"
    cause, remedy, gradient_kind = _CAUSE, "use column_adafactor", StreamedGradient

    def __init__(self, owner: Owner, selector: Selector[Columns], matrices_of: Callable[[Member[Any]], int]) -> None:
        super().__init__(owner, selector)
        self._matrices_of = matrices_of
        self._tallies: dict[Tensor, Tensor] = {}
        self._announced_scale: float | None = None  # inside `training_pass`
        self._loss_scale = 1.0  # of the running pass
        self._marks_training = False  # whether the last training pass was announced, or in train mode
        self._has_dropped_a_pass = self._may_skip_step = False

    @property
    def limits(self) -> Limits:
        return super().limits._replace(scaling=None, accumulation=None)

    def watches(self, member: Member[Any]) -> bool:
        return member.compressed and member.param.numel() > 0

    def summary(self) -> str:
        return (
            "Each micro-batch is applied during its backward pass, with each matrix clipped against its own past. "
            "That replaces clipping by the global norm, which now acts only on the dense weights."
        )

    # Telling training passes from others

    @contextmanager
    def training_pass(self, loss_scale: float = 1.0) -> Iterator[None]:
        outer = self._announced_scale
        self._announced_scale = loss_scale * (outer or 1)
        try:
            yield
        finally:
            self._announced_scale = outer

    def backward(self, loss: Tensor) -> None:
        with self.training_pass():
            loss.backward()

    def _is_training_pass(self) -> bool:
        """Trust an announcement. Without one, a pass in eval mode is training only if the earlier ones were alike."""
        self._loss_scale = running_loss_scale() * (self._announced_scale or 1)
        in_train_mode = getattr(self._model and self._model(), "training", True)
        if self._announced_scale is None and (self.announces_passes or self._marks_training > in_train_mode):
            return False
        if self._announced_scale is None and not in_train_mode:
            self.owner.warn(_IN_EVAL_MODE)
        self._marks_training = in_train_mode or self._announced_scale is not None
        return True

    def take(self, param: Tensor) -> None:
        if self._running_pass().is_training:
            super().take(param)
        else:
            self._drop(param)

    def _drop(self, param: Tensor) -> None:
        param.grad, self._has_dropped_a_pass = None, True
        self.owner.warn(_STRAY)

    def _before_dense_accumulation(self, param: Tensor) -> None:
        if not (running := self._running_pass()).is_training:
            running.set_aside.setdefault(param, param.grad)
            self._drop(param)

    def admit(self, members: Members) -> None:
        super().admit(members)
        for member in () if self._is_removed or self._is_sharded else members:
            if not member.compressed:
                self._hooks.before_accumulation(member.param, never_compiled(weakly(self._before_dense_accumulation)))

    # Counting passes

    def _check_another_pass(self, receipt: Receipt) -> None:
        if receipt.passes >= (declared := self.owner.defaults["accumulation_steps"]):
            raise RuntimeError(
                f"This is backward pass {receipt.passes + 1} since the last step(), but accumulation_steps={declared}. "
                f"{_CAUSE}, with a learning rate that depends on their number. Set accumulation_steps to the number "
                "of backward passes in a step; in Trainer, through optim_args."
            )

    def _note_cleared(self, param: Tensor) -> None:
        self._warn_of_no_step()
        del self._receipts[param]

    def _warn_of_no_step(self) -> None:
        if not self._may_skip_step:
            super()._warn_of_no_step()

    def held_gradients(self) -> Iterable[Tensor]:
        self._may_skip_step = True  # a loss scaler asks for these, and skips the step if a norm is not finite
        return ()

    def discard_held_gradients(self) -> None:
        super().discard_held_gradients()
        for param in self._receipts:
            param.grad = None
        self._receipts.clear()

    def before_saving(self) -> None:
        """Allow it between passes too: every update so far is whole."""

    def _check_before_step(self) -> None:
        super()._check_before_step()
        has_dropped, self._has_dropped_a_pass = self._has_dropped_a_pass, False
        if has_dropped and next(self.gradients(), None) is None:
            raise RuntimeError(
                "stream_adafactor took none of this step's backward passes for training, since they bypassed the "
                "framework's backward() or ran after model.eval(). Use that, or optimizer.backward(loss)."
            )

    def begin(self, members: Members) -> None:
        """Have dense parameters skip a gradient that is not finite, as the others do."""
        dense = [member for member in members if not member.compressed]
        for member, norm in zip(dense, norms_of([member.grad for member in dense]), strict=True):
            member.guard = norm

    def end(self, members: Members) -> None:
        super().end(members)
        self._may_skip_step = False

    # For the rule

    def _norms_for(self, member: Member[Any]) -> Tensor:
        return member.weights.new_zeros(self._matrices_of(member), dtype=compute_dtype(member.param.dtype))

    def pass_of(self, member: Member[Any]) -> StreamedPass:
        """Describe the member's gradient. One that was assigned to `.grad` by hand counts as a step's only pass."""
        if member.param in self._receipts:
            receipt = self._receipts[member.param][0]
            number, scale, norms = receipt.passes, self._loss_scale, receipt.norms
        else:
            number, scale, norms = 0, 1.0, self._norms_for(member)
        tally = self._tallies.get(member.param)
        if tally is None or (len(tally), tally.device) != (len(norms), norms.device):
            tally = self._tallies[member.param] = torch.zeros(len(norms), 3, dtype=torch.int32, device=norms.device)
        return StreamedPass(number, scale, norms, tally)

    def applied(self, member: Member[Any]) -> Tensor:
        return super().applied(member) if (receipt := receipt_of(member.param)) is None else receipt.norms

    def measure(self, members: Members, record: Record) -> None:
        if tallies := list(self._tallies.values()):
            gradients, clipped, skipped = torch.cat([each.to(tallies[0].device) for each in tallies]).sum(0)
            record.add_share("clipped_share", clipped, gradients)
            record.set("skipped_gradients", skipped)

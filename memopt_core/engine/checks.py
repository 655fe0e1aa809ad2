"""The checks that make a step safe.

Kernels get raw pointers, so everything that a user can resize, replace or edit is checked first. A step that is cut
short stops the run, and Ctrl-C waits for the step to end.
"""

import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._compat import fsdp_units, is_flattened_by_fsdp1, version
from memopt_core._logs import logger
from memopt_core.options import OptionError, Options
from memopt_core.state import Buffer, Declaration, Scalar, checkpoint
from memopt_core.state.buffers import mismatch
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.state.member import Member, Members, Owner, Part

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Declare = Callable[[Member[Any]], Declaration]

_STEP: Declaration = {"step": Scalar()}


def check_trainable(member: Member[Any]) -> None:
    param = member.param
    if param.dtype not in DTYPES:
        raise TypeError(f"{member.label} is {param.dtype}. Freeze it, or keep it in fp64, fp32, bf16 or fp16.")
    if is_flattened_by_fsdp1(param) or "ds_id" in vars(param):
        raise TypeError(f"{member.label} was flattened by FSDP1 or DeepSpeed, which hides its shape. Use FSDP2.")


def check_steppable(member: Member[Any]) -> None:
    check_trainable(member)
    if member.param.is_meta:
        raise TypeError(f"{member.label} is on the meta device or offloaded. Load it, or freeze it.")
    if member.param.grad is None:
        return
    grad, weights = member.grad, member.weights
    if grad.layout != torch.strided:
        raise TypeError(f"{member.label} has a sparse gradient. Build its layer with sparse=False.")
    if grad.shape != weights.shape or grad.device != weights.device or grad.dtype not in DTYPES:
        raise ValueError(
            f"{member.label} is {weights.dtype} {tuple(weights.shape)} on {weights.device}, but its gradient is "
            f"{grad.dtype} {tuple(grad.shape)} on {grad.device}. After resizing or moving it, call zero_grad()."
        )


def _changed(before: Options, now: Options) -> list[str]:
    if vars(before) | {"lr": now.lr} == vars(now):
        return []
    return [name for name in now.specs() if name != "lr" and getattr(before, name) != getattr(now, name)]


def _fingerprint(member: Member[Any]) -> list[Any]:
    """Return what a check of the state depends on, but for the options and the step count."""
    param = member.param
    marks: list[Any] = [param.shape, param.dtype, param.device, member.compressed, *member.state]
    for name, held in member.state.items():
        if (kind := type(held)) is Tensor:
            dtype = held.dtype
            marks += held.shape, dtype, held.data_ptr(), held.is_contiguous(), dtype.is_floating_point or version(held)
        elif name != "step":
            marks += kind, held if kind in (int, float, tuple) else object()
    return marks


class StateChecks:
    """Compares state with its declaration, unless nothing has changed since it last passed.

    Indices are read only if someone has touched them since our last step.
    """

    is_optimizer_state = False

    def __init__(self) -> None:
        self._options: dict[Tensor, Options] = {}
        self._indices: dict[Tensor, dict[str, tuple[Tensor, int, int] | None]] = {}
        self._passed: dict[Tensor, tuple[int, list[Any]]] = {}  # the step and fingerprint at the last full check

    def problem(self, member: Member[Any], declare: Declare) -> str | None:
        if problem := mismatch(member.state, _STEP):
            return problem
        try:
            declaration = declare(member)
        except (KeyError, TypeError, ValueError) as error:  # it reads its sizes from the state's numbers
            return f"its layout cannot be read ({error!r})"
        if problem := mismatch(member.state, declaration):
            return problem
        known = self._indices.setdefault(member.param, {})
        for name, declared in declaration.items():
            if isinstance(declared, Buffer) and declared.is_safe is not None:
                indices, seen = member.state[name], known.setdefault(name, None)
                untouched = (
                    seen is not None and seen[0] is indices and seen[1:] == (version(indices), indices.data_ptr())
                )
                if not (untouched or declared.is_safe()):
                    return f"{name} are out of range or out of order"
                known[name] = indices, version(indices), indices.data_ptr()
        return None

    def check(self, member: Member[Any], declare: Declare) -> None:
        """Refuse state that no longer fits its parameter, after moving it to the parameter's device."""
        edited = _changed(self._options.get(member.param, member.options), member.options)
        state, (earliest, passed) = member.state, self._passed.get(member.param, (0, None))
        step = state.get("step") if isinstance(state, dict) else None
        if not edited and type(step) is int and step >= earliest and _fingerprint(member) == passed:
            return
        device = member.param.device
        checkpoint.check_shape(member.label, state, member.param)
        if any(type(held) is Tensor and held.device != device for held in state.values()):
            state.update(checkpoint.copied_to(state, device))
        fixed = [name for name in edited if member.options.spec(name).fixed]
        problem = "it was laid out for the earlier value" if fixed else self.problem(member, declare)
        if problem:
            cause = f"{', '.join(fixed or edited)} changed" if edited else "its dtype or its state was changed"
            raise CheckpointError(
                f"The state of {member.label} no longer fits, since {cause}: {problem}. "
                "Undo that, or make a new optimizer."
            )
        self._passed[member.param] = state["step"], _fingerprint(member)

    def trust(self, member: Member[Any], declare: Declare) -> None:
        """Remember the state as our own step left it, so that the next check need not read its indices."""
        self._options[member.param] = member.options
        if member.param not in self._indices:
            declared = declare(member).items()
            self._indices[member.param] = {name: None for name, each in declared if getattr(each, "is_safe", None)}
        known = self._indices[member.param]
        for name in known.keys() & member.state.keys():
            indices = member.state[name]
            known[name] = indices, version(indices), indices.data_ptr()


class ReplacedParameters(Part):
    """Refuses parameters that FSDP2 has replaced in the model, which would silently never get a gradient."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._unchecked: weakref.ref[nn.Module] | None = None
        self._were_the_models: set[int] = set()

    def attach(self, model: nn.Module) -> None:
        self._unchecked, self._were_the_models = weakref.ref(model), set(map(id, model.parameters()))

    def prepare(self, members: Members) -> None:
        model = None if self._unchecked is None else self._unchecked()
        if model is not None and (pairs := [pair for unit in fsdp_units(model) for pair in unit.parameters()]):
            trained = {shard for shard, _ in pairs} | (set(model.parameters()) - {copy for _, copy in pairs})
            replaced = self._were_the_models - set(map(id, trained))
            for member in self.owner.members():
                if member.param.requires_grad and id(member.param) in replaced:
                    raise OptionError(
                        f"FSDP2 has replaced {member.label} in the model, so it would never be trained. Create the "
                        "optimizer after fully_shard(), and call model.reshard() first if the model has already run."
                    )
        self._unchecked = None


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    waiting: list[Any] = []

    def defer(number: int, frame: Any) -> None:
        if waiting:
            waiting.clear()
            previous(number, frame)
        else:
            waiting.extend((number, frame))
            logger.warning("Finishing this optimizer step first. Press Ctrl-C again to abandon it.")

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if waiting:
        previous(*waiting)


class Interruptions:
    def __init__(self) -> None:
        self._cause: str | None = None

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        with _ctrl_c_deferred():
            try:
                yield
            except BaseException as error:
                self._cause = repr(error)
                raise

    def refuse_if_broken(self) -> None:
        if self._cause is not None:
            raise RuntimeError(
                f"An earlier step was cut short by {self._cause}, so this optimizer's state is only partly updated. "
                "Load a checkpoint, or keep the model's weights and make a new optimizer."
            )

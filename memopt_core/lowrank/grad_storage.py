"""`error_storage="grad"`: the error lives in the gradient's memory.

Between steps the optimizer holds the tensor and `.grad` is None, so no `zero_grad` can reach it. The first
gradient of a step is added to it, and it serves as `.grad` until the step.
"""

import weakref

import torch
from torch import Tensor

from memopt_core.hooks import HookSet

_REMEDY = "Use error_storage='int8' or 'full'."


class GradStorage:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._hooks = HookSet()
        self._watched: set[Tensor] = set()
        self._lent: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}  # `.grad` and its version after backward
        self._spoilt = False

    def watch(self, param: Tensor) -> None:
        if param not in self._watched:
            self._watched.add(param)
            lend = weakref.WeakMethod(self._lend)
            self._hooks.after_accumulation(param, lambda tensor: (method := lend()) and method(tensor))

    def release(self) -> None:
        self._hooks.remove()
        self._watched.clear()

    def forget_loans(self) -> None:
        self._lent.clear()
        self._spoilt = False

    def _lend(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or param.grad is None or param.grad.is_sparse:
            return
        error = optimizer.state.get(param, {}).get("error")
        if param not in self._lent and error is not None and error.shape == param.shape:
            param.grad = error.add_(param.grad)
        if param in self._lent and self._lent[param][0]() is not param.grad:
            self._spoilt = True  # cleared since the last backward pass, and the error with it
        self._lent[param] = weakref.ref(param.grad), -1
        # Queued twice, so as to run after DDP has written the averaged gradient back.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: engine.queue_callback(lambda: self._note_version(param)))

    def _note_version(self, param: Tensor) -> None:
        assert param.grad is not None
        self._lent[param] = weakref.ref(param.grad), param.grad._version

    def check(self) -> None:
        for param, (_, version) in self._lent.items():
            if self._spoilt or param.grad is None or param.grad._version != version:
                raise RuntimeError(
                    "A gradient was clipped, unscaled or cleared between backward() and step(). With "
                    f"error_storage='grad' it holds the error as well, so that cannot be right. {_REMEDY}"
                )

    def collect(self, param: Tensor, error: Tensor) -> None:
        """Leave the whole of `g + e` in `error`, and make that the gradient."""
        assert param.grad is not None
        if self._lent.pop(param, None) is None:
            error.add_(param.grad)
        elif param.grad is not error:
            error.copy_(param.grad)
        param.grad = error

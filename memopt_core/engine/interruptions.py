"""A step is whole or it is reported: Ctrl-C waits for its end, and any other break stops the run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memopt_core._logs import logger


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

"""The `memopt` logger, and making its few lines visible in programs whose own logging would hide them."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


def _plain_logger(name: str) -> logging.Logger:
    """Return a logger that is not of the program's own class. Axolotl's drops other libraries' INFO."""
    theirs = logging.getLoggerClass()
    logging.setLoggerClass(logging.Logger)
    try:
        return logging.getLogger(name)
    finally:
        logging.setLoggerClass(theirs)


def _is_on_console(handler: Any) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return handler.stream.fileno() in (1, 2)
    return False


class _Fallback(logging.Handler):
    """Prints a record if the program has no handlers, or has some on the console that all drop it."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [each for each in (*logger.handlers, *logging.root.handlers * logger.propagate) if each is not self]
        shown = [record.levelno >= each.level and each.filter(record) for each in filter(_is_on_console, others)]
        if not others or (shown and not any(shown)):
            print("[memopt]", self.format(record), file=sys.stderr)


logger, _kernels_logger = _plain_logger("memopt"), _plain_logger("memopt.kernels")
logger.addHandler(_Fallback())


def announce(message: str, source: logging.Logger = logger) -> None:
    """Log at INFO, which shows unless the user has set a level for the `memopt` logger."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    source.info(message)


@functools.cache
def announce_compiling(kind: str) -> None:
    announce(f"Compiling {kind} kernels that are not yet cached, which can take half a minute.", _kernels_logger)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the logger, such as while building an optimizer that will never step."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)

"""The `memopt` logger, and making its few lines visible in programs that have not set up logging."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("memopt")


def announce(message: str, source: logging.Logger = logger) -> None:
    """Log at INFO, which shows unless the user has set a level for the `memopt` logger."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        fallback = logging.StreamHandler()
        fallback.setFormatter(logging.Formatter("[memopt] %(message)s"))
        fallback.addFilter(lambda _: not logging.getLogger().handlers)
        logger.addHandler(fallback)
    source.info(message)


@functools.cache
def announce_compiling(kind: str) -> None:
    message = f"Compiling {kind} kernels that are not yet cached, which can take half a minute."
    announce(message, logger.getChild("kernels"))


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

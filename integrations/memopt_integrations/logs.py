"""Making memopt's few log lines visible in programs that have not set up logging."""

import logging

logger = logging.getLogger("memopt")


def announce(message: str) -> None:
    """Log at INFO, which shows unless the user has set a level for the `memopt` logger."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        fallback = logging.StreamHandler()
        fallback.setFormatter(logging.Formatter("[memopt] %(message)s"))
        fallback.addFilter(lambda _: not logging.getLogger().handlers)
        logger.addHandler(fallback)
    logger.info(message)

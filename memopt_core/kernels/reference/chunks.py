"""Work in pieces, so that temporaries stay small whatever the tensor's size."""

from collections.abc import Iterator

CHUNK_ENTRIES = 1 << 20


def chunks(count: int, entries_each: int = 1) -> Iterator[slice]:
    size = max(1, CHUNK_ENTRIES // max(1, entries_each))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))

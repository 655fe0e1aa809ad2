"""Work in pieces, so that temporaries stay small whatever the tensor's size."""

from collections.abc import Iterator

from torch import Tensor

CHUNK_ENTRIES = 1 << 20
_GPU_CHUNK_ENTRIES = 1 << 24  # there, each operation costs a launch


def chunks(count: int, entries_each: int = 1, *, beside: Tensor) -> Iterator[slice]:
    size = max(1, (CHUNK_ENTRIES if beside.is_cpu else _GPU_CHUNK_ENTRIES) // max(1, entries_each))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))

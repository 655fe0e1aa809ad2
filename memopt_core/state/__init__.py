"""What an optimizer keeps: declared once, then allocated, checked, counted and saved from that."""

from memopt_core.state.buffers import (
    Buffer,
    Declaration,
    Replicated,
    Scalar,
    State,
    allocate,
    declared_bytes,
    flat,
    state_bytes,
    unwrap,
    write_back,
)

__all__ = [
    "Buffer",
    "Declaration",
    "Replicated",
    "Scalar",
    "State",
    "allocate",
    "declared_bytes",
    "flat",
    "state_bytes",
    "unwrap",
    "write_back",
]

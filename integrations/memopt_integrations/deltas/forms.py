"""The change from one tensor to another, in its smallest form. New values are stored, since sums would round."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from memopt_integrations.deltas.files import raw_bytes

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # positions take 8 bytes each, so they are never all in memory


class Change(NamedTuple):
    form: str  # same, entries, columns or whole
    parts: dict[str, Tensor]
    dim: int = 0  # along which columns are numbered
    differing: int = 0  # entries

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


def digest(*tensors: Tensor, dtype: torch.dtype | None = None) -> str:
    """Hash the tensors. With a `dtype`, they are cast to it in chunks, so that no whole copy is made."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{dtype or tensor.dtype}{tuple(tensor.shape)}".encode())
        for chunk in tensor.reshape(-1).split(_CHUNK):
            hashed.update(raw_bytes(chunk.to(dtype or tensor.dtype)))
    return hashed.hexdigest()[:32]


def bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, so that a NaN equals itself and -0.0 differs from 0.0."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def lines_with(changed: Tensor, dim: int) -> Tensor:
    """Return the indices along `dim` at which anything is set."""
    if not changed.numel():
        return changed.new_empty(0, dtype=torch.int64)
    others = [other for other in range(changed.dim()) if other != dim]
    return (changed.view(torch.uint8).amax(others) if others else changed).nonzero().view(-1)


def _gaps(changed: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the entries skipped before each changed one. The dtype's largest value skips that many, and marks none."""
    most, last = torch.iinfo(dtype).max, -1
    for start in range(0, len(changed), _CHUNK):
        positions = changed[start : start + _CHUNK].nonzero().view(-1) + start
        if len(positions):
            gaps = positions.diff(prepend=positions.new_tensor([last])) - 1
            ends = (gaps // most + 1).cumsum(0)
            codes = positions.new_full((int(ends[-1]),), most, dtype=dtype)
            codes[ends - 1] = (gaps % most).to(dtype)
            last = int(positions[-1])
            yield codes


def _positions(gaps: Tensor) -> Iterator[Tensor]:
    last = -1
    for codes in gaps.split(_CHUNK):
        marks = codes != torch.iinfo(gaps.dtype).max
        reached = (codes.long() + marks).cumsum(0) + last
        last = int(reached[-1])
        yield reached[marks]


def _entries(changed: Tensor, new: Tensor, count: int, to_beat: int) -> Change | None:
    best, room = None, to_beat - count * new.element_size()
    for dtype in (torch.uint8, torch.int16, torch.int32):
        if count * dtype.itemsize < room and (gaps := torch.cat(list(_gaps(changed, dtype)))).nbytes < room:
            best, room = gaps, gaps.nbytes
    if best is None:
        return None
    values = torch.cat([bits(new)[positions] for positions in _positions(best)])
    return Change("entries", {"gaps": best, "values": values.view(new.dtype)}, differing=count)


def encode(old: Tensor, new: Tensor) -> Change:
    """Return the smallest encoding of the change from `old` to `new`, which have one shape and dtype."""
    return encode_marked(bits(old) != bits(new), new)


def _columns(new: Tensor, dim: int, indices: Tensor, count: int) -> Change:
    values = bits(new).index_select(dim, indices.to(new.device)).view(new.dtype)
    return Change("columns", {"indices": indices.int(), "values": values}, dim, count)


def encode_marked(marks: Tensor, new: Tensor) -> Change:
    """Return the smallest encoding of these entries of `new`. The marks are booleans that broadcast to it."""
    if marks.shape != new.shape and marks.any():  # without a mask of the tensor's size, where that can be done
        count, spread = (
            int(marks.sum()) * new.numel() // marks.numel(),
            [dim for dim, size in enumerate(marks.shape) if size > 1],
        )
        if count == new.numel():
            return Change("whole", {"values": new}, differing=count)
        if len(spread) == 1:
            return _columns(new, spread[0], marks.flatten().nonzero().view(-1), count)
    if not marks.any():
        return Change("same", {})
    changed, new = marks.expand(new.shape).contiguous(), new.to(marks.device)
    count = int(changed.count_nonzero())
    lines = [lines_with(changed, dim) for dim in range(new.dim())]
    sizes = [len(indices) * (new.nbytes // length + 4) for indices, length in zip(lines, new.shape, strict=True)]
    smallest = min([new.nbytes, *sizes])
    if entries := _entries(changed.view(-1), new.reshape(-1), count, smallest):
        return entries
    if smallest == new.nbytes:
        return Change("whole", {"values": new}, differing=count)
    dim = sizes.index(smallest)
    return _columns(new, dim, lines[dim], count)


def marks_of(change: Change, shape: Sequence[int]) -> Tensor:
    """Return the entries that a change writes, as booleans that broadcast to the shape."""
    if change.form == "columns":
        marks = torch.zeros([size if dim == change.dim else 1 for dim, size in enumerate(shape)], dtype=torch.bool)
        return marks.index_fill_(change.dim, change.parts["indices"].long(), True)
    if change.form == "entries":
        marks = torch.zeros(tuple(shape), dtype=torch.bool)
        for positions in _positions(change.parts["gaps"]):
            marks.view(-1)[positions] = True
        return marks
    return torch.tensor(change.form == "whole")


def fits(change: Change, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Return whether a change from a file can be written into a tensor of this shape and dtype."""
    if change.form == "same":
        return True
    values, where = change.parts["values"], change.parts.get("indices", change.parts.get("gaps"))
    if where is None or values.dtype != dtype:
        return (list(values.shape), values.dtype) == (list(shape), dtype)
    if (
        where.dim() != 1
        or not len(where)
        or where.dtype not in (torch.uint8, torch.int16, torch.int32)
        or where.min() < 0
    ):
        return False
    if change.form == "entries":
        count = int((where != torch.iinfo(where.dtype).max).sum())
        return values.shape == (count,) and int(where.sum()) + count <= math.prod(shape)
    wanted = [len(where) if dim == change.dim else size for dim, size in enumerate(shape)]
    return change.dim in range(len(shape)) and list(values.shape) == wanted and int(where.max()) < shape[change.dim]


def patch_(tensor: Tensor, change: Change) -> Tensor:
    """Write a change into a contiguous tensor, in place."""
    if change.form == "same":
        return tensor
    parts = {name: part.to(tensor.device) for name, part in change.parts.items()}
    target, values = bits(tensor), bits(parts["values"])
    if change.form == "whole":
        target.copy_(values)
    elif change.form == "columns":
        target.index_copy_(change.dim, parts["indices"].long(), values)
    else:
        for positions in _positions(parts["gaps"]):
            target.view(-1)[positions], values = values[: len(positions)], values[len(positions) :]
    return tensor


def fitted(base: Tensor, kept: Sequence[int], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a new tensor of this shape and dtype, with the base's first `kept` entries along each dimension."""
    corner = tuple(map(slice, kept))
    result = base.new_zeros(tuple(shape), dtype=dtype)
    result[corner] = base[corner]
    return result

"""The change from one tensor to another, in its smallest form. It holds new values, since differences round."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GAP_DTYPES = (torch.uint8, torch.int16, torch.int32)
_CHUNK = 1 << 20  # positions take 8 bytes each, so they are never all in memory


class Change(NamedTuple):
    form: str  # same, entries, columns or whole
    parts: dict[str, Tensor]
    dim: int = 0  # along which columns are numbered
    differing: int = 0  # entries

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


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
    """Yield how many entries lie before each changed one. A longer gap than the dtype holds repeats its maximum."""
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
    for dtype in _GAP_DTYPES:
        if count * dtype.itemsize < room and (gaps := torch.cat(list(_gaps(changed, dtype)))).nbytes < room:
            best, room = gaps, gaps.nbytes
    if best is None:
        return None
    values = torch.cat([bits(new)[positions] for positions in _positions(best)])
    return Change("entries", {"gaps": best, "values": values.view(new.dtype)}, differing=count)


def _columns(new: Tensor, dim: int, indices: Tensor, count: int) -> Change:
    values = bits(new).index_select(dim, indices.to(new.device)).view(new.dtype)
    return Change("columns", {"indices": indices.int(), "values": values}, dim, count)


def encode(marks: Tensor, new: Tensor) -> Change:
    """Return the smallest encoding of these entries of `new`. The marks are booleans that broadcast to it."""
    if marks.shape != new.shape and marks.any():  # without a mask of the tensor's size, where that can be done
        count = int(marks.sum()) * new.numel() // marks.numel()
        spread = [dim for dim, size in enumerate(marks.shape) if size > 1]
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
    if where.dim() != 1 or not len(where) or where.dtype not in _GAP_DTYPES or where.min() < 0:
        return False
    if change.form == "entries":
        count = int((where != torch.iinfo(where.dtype).max).sum())
        return values.shape == (count,) and int(where.sum()) + count <= math.prod(shape)
    wanted = [len(where) if dim == change.dim else size for dim, size in enumerate(shape)]
    return change.dim in range(len(shape)) and list(values.shape) == wanted and int(where.max()) < shape[change.dim]


def patch_(tensor: Tensor, change: Change) -> Tensor:
    """Write a change into a contiguous tensor, in place and in that tensor's dtype."""
    if change.form == "same":
        return tensor
    parts = {name: part.to(tensor.device) for name, part in change.parts.items()}
    target, values = bits(tensor), bits(parts["values"].to(tensor.dtype))
    if change.form == "whole":
        target.copy_(values)
    elif change.form == "columns":
        target.index_copy_(change.dim, parts["indices"].long(), values)
    else:
        for positions in _positions(parts["gaps"]):
            target.view(-1)[positions], values = values[: len(positions)], values[len(positions) :]
    return tensor


def fitted(base: Tensor, kept: Sequence[int], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor of this shape and dtype, with the base's first `kept` entries along each dimension.

    Its other entries are zeros. If the base is such a tensor already, it is returned itself.
    """
    if list(base.shape) == list(kept) == list(shape) and base.dtype == dtype and base.is_contiguous():
        return base
    corner = tuple(map(slice, kept))
    result = base.new_zeros(tuple(shape), dtype=dtype)
    result[corner] = base[corner]
    return result


class UndoLog:
    """What a tensor's entries held before they changed. It lies on the CPU, and is about as small as the changes."""

    def __init__(self) -> None:
        self._changes: list[Change] = []

    def keep(self, values: Tensor, marks: Tensor) -> None:
        """Record the marked entries, which are about to change."""
        change = encode(marks, values)
        parts = {name: part.to("cpu", copy=True).contiguous() for name, part in change.parts.items()}
        self._changes.append(change._replace(parts=parts))

    def reverted(self, values: Tensor) -> Tensor:
        """Return the tensor as it was before all recorded changes, without writing into it."""
        if self._changes:
            values = values.clone(memory_format=torch.contiguous_format)
        for change in reversed(self._changes):
            is_whole = change.form == "whole"  # and so it may have another shape
            values = change.parts["values"].to(values, copy=True) if is_whole else patch_(values, change)
        return values


def trained_in(start: Tensor, new: Tensor) -> torch.dtype | None:
    """Return the half dtype that the base was rounded to for training, if that explains most differences."""
    if not new.is_floating_point() or new.element_size() <= 2:
        return None
    start, new = (tensor.reshape(-1)[:: (new.numel() >> 12) | 1] for tensor in (start, new))
    differing = {
        half: int((bits(start.to(half or new.dtype).to(new.dtype)) != bits(new)).sum()) for half in (None, *HALVES)
    }
    best = min(differing, key=differing.__getitem__)
    return best if differing[best] < differing[None] / 2 else None


def start_of(old: Tensor, new: Tensor) -> tuple[Tensor | None, torch.dtype | None]:
    """Return the base's tensor as training found it, and the half dtype that it was rounded to, if any.

    It has the tuned tensor's shape and dtype, and may overwrite `old`. It is None if the two cannot be compared.
    """
    if old.dim() != new.dim() or not (old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point())):
        return None, None
    start = fitted(old, list(map(min, old.shape, new.shape)), new.shape, new.dtype)
    half = trained_in(start, new)
    return (start.copy_(start.to(half)) if half else start), half

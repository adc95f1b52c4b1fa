"""Marks: for each element of a tensor, the record that it depends on.

A mark holds a record's number beside its complement, so OR joins marks, and the join of two records
has a bit set in both halves. An array of marks has its tensor's rank and broadcasts to its shape.
It has length 1 wherever it is constant, so a batch of images needs one mark for each image.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Marks: TypeAlias = NDArray[np.int64]

PUBLIC = 0  # Depends on no record.
_HALF = 31
_LOW = (1 << _HALF) - 1
MIXED = _LOW | _LOW << _HALF


def of_records(numbers: Sequence[int] | NDArray[np.int64]) -> Marks:
    low = np.asarray(numbers, np.int64)
    return low | (low ^ _LOW) << _HALF


def record_numbers(marks: Marks) -> NDArray[np.int64]:
    """The inverse of ``of_records``."""
    return marks & _LOW


def mixed(marks: Marks) -> NDArray[np.bool_]:
    return np.asarray(marks & marks >> _HALF != 0)


def any_mixed(marks: Marks) -> bool:
    return bool(np.count_nonzero(marks & marks >> _HALF))


def as_mixed(marks: Marks) -> Marks:
    return np.where(marks == PUBLIC, PUBLIC, MIXED)


def public(rank: int) -> Marks:
    return np.zeros((1,) * rank, np.int64)


def along(marks: Marks, dim: int, rank: int) -> Marks:
    """A vector of marks, laid along one dimension."""
    return marks.reshape([-1 if place == dim else 1 for place in range(rank)])


@lru_cache(maxsize=64)
def of_rows(records: int, views: int | tuple[int, ...], dim: int, rank: int) -> Marks:
    """Each record has ``views`` adjacent rows, or each its own number of them."""
    return along(of_records(np.arange(records).repeat(views)), dim, rank)


def joined(parts: Iterable[Marks]) -> Marks:
    return np.asarray(reduce(np.bitwise_or, parts))


def joined_over(marks: Marks, dims: Iterable[int] | None = None) -> Marks:
    """Join along ``dims``, or along all, and keep the rank."""
    rank = marks.ndim
    dims = range(rank) if dims is None or not rank else dims
    varying = tuple(dim % rank for dim in dims if marks.shape[dim] != 1)
    return np.bitwise_or.reduce(marks, varying, keepdims=True) if varying else marks


def joined_except(marks: Marks, *kept: int) -> Marks:
    return joined_over(marks, [dim for dim in range(marks.ndim) if dim not in kept])


def with_rank(marks: Marks, rank: int) -> Marks:
    """Add or drop trailing dimensions of length 1."""
    return marks.reshape(marks.shape[:rank] + (1,) * (rank - marks.ndim))


def expanded(marks: Marks, shape: Sequence[int], dims: Iterable[int]) -> Marks:
    """A fresh array with the tensor's own length along ``dims``."""
    wanted = list(marks.shape)
    for dim in dims:
        wanted[dim] = shape[dim]
    return np.broadcast_to(marks, wanted).copy()


def fitted(marks: Marks, shape: Sequence[int]) -> Marks:
    """``marks`` as they broadcast to ``shape``, or their join if they do not."""
    if marks.ndim < len(shape):
        marks = marks.reshape((1,) * (len(shape) - marks.ndim) + marks.shape)
    if marks.ndim == len(shape) and all(
        m in (1, n) for m, n in zip(marks.shape, shape, strict=True)
    ):
        return marks
    return joined_over(marks).reshape((1,) * len(shape))


def compacted(marks: Marks) -> Marks:
    """Shorten each dimension along which the marks are constant."""
    if marks.size > max(marks.shape, default=1):
        for dim in reversed(range(marks.ndim)):
            first = marks[(slice(None),) * dim + (slice(1),)]
            if marks.shape[dim] > 1 and (marks == first).all():
                marks = first
    return marks


class Shadow(NamedTuple):
    """The marks of a storage, which its views share: byte i has ``cells[i // block % period]``."""

    block: int
    data: bytes  # So that it can be hashed.

    @classmethod
    def of(cls, block: int, cells: Marks) -> "Shadow":
        return cls(block, cells.astype(np.int64, copy=False).tobytes())

    @property
    def cells(self) -> Marks:
        return np.frombuffer(self.data, np.int64)

    def read(self, view: Tensor) -> Marks:
        size, period = view.element_size(), len(self.cells)
        if period == 1:
            return self.cells.reshape((1,) * view.ndim)
        start = int(view.storage_offset()) * size
        steps = _steps_between_cells(view.shape, view.stride(), start, size, self.block, period)
        if steps is None:  # A view in a wider dtype, whose elements may span cells.
            places = _places([*view.shape, size], [*(size * s for s in view.stride()), 1], start)
            return compacted(np.bitwise_or.reduce(self.cells[places // self.block % period], -1))
        if start == 0 and steps.in_order:
            return self.cells.reshape(steps.shape)
        places = _places(steps.shape, steps.strides, start) // self.block % period
        return compacted(np.asarray(self.cells[places]))


_NO_MARKS = Shadow.of(1, np.zeros(1, np.int64))


def written(shadow: Shadow | None, view: Tensor, marks: Marks, nbytes: int) -> Shadow:
    """The shadow of a storage of ``nbytes``, once ``view`` has been given ``marks``."""
    size, shape, strides = view.element_size(), view.shape, view.stride()
    order = _memory_order(shape, strides)
    if order is not None and view.numel() * size == nbytes:
        varying = [place for place, dim in enumerate(order) if marks.shape[dim] > 1]
        if not varying:
            return Shadow.of(nbytes, marks)
        spanned = order[varying[0] : varying[-1] + 1]
        if len(varying) > 1:
            others = [dim for dim in range(len(shape)) if dim not in spanned]
            marks = expanded(marks, shape, spanned).transpose(*spanned, *others)
        return Shadow.of(strides[spanned[-1]] * size, marks)
    return _written_in_part(shadow or _NO_MARKS, view, marks, nbytes)


def _written_in_part(shadow: Shadow, view: Tensor, marks: Marks, nbytes: int) -> Shadow:
    if (shadow.read(view) == marks).all():
        return shadow
    size, shape = view.element_size(), list(view.shape)
    start, strides = int(view.storage_offset()) * size, [size * stride for stride in view.stride()]
    run = size  # Adjacent bytes with one mark.
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] == run and marks.shape[dim] == 1:
            run, shape[dim] = run * shape[dim], 1
    steps = [stride for stride, length in zip(strides, shape, strict=True) if length > 1]
    block = math.gcd(shadow.block if len(shadow.cells) > 1 else 0, run, start, nbytes, *steps)
    if block == shadow.block and len(shadow.cells) * block == nbytes:
        cells = shadow.cells.copy()
    else:
        cells = shadow.cells[np.arange(0, nbytes, block) // shadow.block % len(shadow.cells)]
    cells[_places([*shape, run // block], [*strides, block], start) // block] = marks[..., None]
    return Shadow.of(block, cells)


@lru_cache(maxsize=4096)
def _memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int] | None:
    """The dimensions longer than 1, outermost first, or None if there are gaps or overlaps."""
    order = sorted((dim for dim, n in enumerate(shape) if n > 1), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return order


class _CellStrides(NamedTuple):
    shape: tuple[
        int, ...
    ]  # With length 1 where a view stays within a cell, or skips whole periods.
    strides: tuple[int, ...]
    in_order: bool  # Whether one dimension walks through every cell.


@lru_cache(maxsize=4096)
def _steps_between_cells(
    shape: tuple[int, ...], strides: tuple[int, ...], start: int, size: int, block: int, period: int
) -> _CellStrides | None:
    strides = tuple(size * stride for stride in strides)
    moving = [dim for dim, n in enumerate(shape) if n > 1 and strides[dim] % (block * period)]
    moving.sort(key=strides.__getitem__)
    for inner in range(len(moving), -1, -1):
        reach = size + sum((shape[dim] - 1) * strides[dim] for dim in moving[:inner])
        outer = moving[inner:]
        grain = math.gcd(block, *(strides[dim] for dim in outer))
        if start % grain + reach <= grain:
            in_order = [(shape[dim], strides[dim]) for dim in outer] == [(period, block)]
            return _CellStrides(
                tuple(n if d in outer else 1 for d, n in enumerate(shape)), strides, in_order
            )
    return None


def _places(shape: Sequence[int], strides: Sequence[int], start: int) -> NDArray[np.int64]:
    places = np.full((1,) * len(shape), start, np.int64)
    for dim, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length != 1:
            places = places + along(np.arange(length) * stride, dim, len(shape))
    return places

"""The norms and weighted sums of any number of written-out gradients, one launch for each dtype.

Each tensor is [samples, *shape], and a sample's values are read in the order of their memory.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import VECTOR, Table, find_row, is_aligned, launch, pointer
from eachgrad.kernels.cuda.proof import ArgumentOutline, Proven
from eachgrad.kernels.stock import dense as stock

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# A table's columns after the first. The other tensor is a mask or the weights.
_GRADS, _SIZE, _STRIDE, _ALIGNED, _OTHER, _OUT, _WIDTH = map(tl.constexpr, range(1, 8))
_VECTOR = tl.constexpr(VECTOR)
_SQUARED_BLOCK, _SQUARED_STEP = tl.constexpr(1 << 15), tl.constexpr(1 << 11)
_SUMMED_BLOCK, _SUMMED_SAMPLES = tl.constexpr(512), tl.constexpr(8)


@triton.jit
def _length(cell: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    return tl.load(cell) // _VECTOR * _VECTOR if ALIGNED else tl.load(cell)


@triton.jit
def _block_square(
    row: tl.tensor, sample: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    size = _length(row + _SIZE, ALIGNED)
    grads = pointer(row + _GRADS, DTYPE, ALIGNED) + sample * _length(row + _STRIDE, ALIGNED)
    keep, has_mask = pointer(row + _OTHER, tl.uint8, ALIGNED), tl.load(row + _OTHER) != 0
    squares = tl.zeros((_SQUARED_STEP,), tl.float32)
    for first in range(start, tl.minimum(start + _SQUARED_BLOCK, size), _SQUARED_STEP):
        at = first + tl.arange(0, _SQUARED_STEP)
        values = tl.load(grads + at, at < size, 0.0).to(tl.float32)
        if has_mask:
            values = tl.where(tl.load(keep + at, at < size, 0) != 0, values, 0.0)
        squares += values * values
    return tl.sum(squares)


@triton.jit(do_not_specialize=["rows", "count"])
def _square(
    table: tl.tensor, out: tl.tensor, rows: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr
) -> None:
    """`out` is [blocks, samples]."""
    row, block = find_row(table, rows, tl.program_id(0) // count, _WIDTH)
    sample = tl.program_id(0) % count
    if tl.load(row + _ALIGNED) != 0:
        total = _block_square(row, sample, block * _SQUARED_BLOCK, DTYPE, True)
    else:
        total = _block_square(row, sample, block * _SQUARED_BLOCK, DTYPE, False)
    tl.store(out + tl.program_id(0), total)


@triton.jit(do_not_specialize=["count"])
def _add_blocks(table: tl.tensor, blocks: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    """In a fixed order, which atomic additions would not keep. `out` is [rows, samples]."""
    row = table + tl.program_id(0) // count * _WIDTH
    first, number = tl.load(row), tl.cdiv(tl.load(row + _SIZE), _SQUARED_BLOCK)
    total = tl.zeros((128,), tl.float32)
    for begin in range(0, number, 128):
        at = begin + tl.arange(0, 128)
        total += tl.load(blocks + (first + at) * count + tl.program_id(0) % count, at < number, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def _block_sum(
    row: tl.tensor, count: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    size, stride = _length(row + _SIZE, ALIGNED), _length(row + _STRIDE, ALIGNED)
    grads, weights = pointer(row + _GRADS, DTYPE, ALIGNED), pointer(row + _OTHER, tl.float32, False)
    at = start + tl.arange(0, _SUMMED_BLOCK)
    total = tl.zeros((_SUMMED_SAMPLES, _SUMMED_BLOCK), tl.float32)
    for first in range(0, count, _SUMMED_SAMPLES):
        samples = (first + tl.arange(0, _SUMMED_SAMPLES))[:, None]
        weight = tl.load(weights + samples, samples < count, 0.0)
        # A sample of weight zero is not read, so its NaN cannot reach the sum.
        is_read = (weight != 0) & (at < size)[None, :]
        values = tl.load(grads + samples * stride + at[None, :], is_read, 0.0)
        total += weight * values.to(tl.float32)
    tl.store(pointer(row + _OUT, tl.float32, ALIGNED) + at, tl.sum(total, 0), at < size)


@triton.jit(do_not_specialize=["rows", "count"])
def _weigh(table: tl.tensor, rows: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr) -> None:
    row, block = find_row(table, rows, tl.program_id(0), _WIDTH)
    if tl.load(row + _ALIGNED) != 0:
        _block_sum(row, count, block * _SUMMED_BLOCK, DTYPE, True)
    else:
        _block_sum(row, count, block * _SUMMED_BLOCK, DTYPE, False)


def _without_gaps(grads: Tensor) -> Tensor:
    """`grads`, copied unless each sample's values fill one stretch of memory."""
    expected = 1
    for stride, size in sorted(zip(grads.stride()[1:], grads.shape[1:], strict=True)):
        if size > 1 and stride != expected:
            return grads.contiguous()
        expected *= size
    return grads


def _like_a_sample(grads: Tensor, dtype: torch.dtype) -> Tensor:
    return grads.new_empty_strided(grads.shape[1:], grads.stride()[1:], dtype=dtype)


def _table(
    grads: Sequence[Tensor],
    others: Sequence[Tensor | None],
    outs: Sequence[Tensor | None],
    block: int,
) -> tuple[Table, int]:
    """The table, and its number of blocks."""
    sizes = [part.numel() // len(part) for part in grads]
    *firsts, blocks = accumulate((math.ceil(size / block) for size in sizes), initial=0)
    rows = []
    for first, part, size, other, out in zip(firsts, grads, sizes, others, outs, strict=True):
        aligned = is_aligned([part, other if out is None else out], size, part.stride(0))
        rows.append((first, part, size, part.stride(0), aligned, other, out))
    return Table(rows), blocks


def _in_the_same_order(keep: Tensor | None, grads: Tensor) -> Tensor | None:
    if keep is None or keep.stride() == grads.stride()[1:]:
        return keep
    return _like_a_sample(grads, torch.bool).copy_(keep)


def _squared_norms(grads: Sequence[Tensor], keeps: Sequence[Tensor | None]) -> list[Tensor]:
    grads = list(map(_without_gaps, grads))
    keeps = list(map(_in_the_same_order, keeps, grads))
    table, blocks = _table(grads, keeps, [None] * len(grads), _SQUARED_BLOCK.value)
    rows, count, device = len(grads), len(grads[0]), grads[0].device
    out = grads[0].new_empty(blocks, count, dtype=torch.float32)
    launch(_square, blocks * count, device, table, out, rows, count, _DTYPES[grads[0].dtype])
    if blocks > rows:
        parts, out = out, out.new_empty(rows, count)
        launch(_add_blocks, rows * count, device, table.sizes_only(), parts, out, count)
    return list(out.unbind())


def _weighted_sums(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    grads = list(map(_without_gaps, grads))
    sums = [_like_a_sample(part, torch.float32) for part in grads]
    table, blocks = _table(
        grads, [w.to(sums[0]).contiguous() for w in weights], sums, _SUMMED_BLOCK.value
    )
    first = grads[0]
    launch(_weigh, blocks, first.device, table, len(grads), len(first), _DTYPES[first.dtype])
    return sums


# One compiled kernel serves all shapes, and copies of a model's gradients might not fit.
_SHAPES = [((1 << 15) + 24,), (7, 9), *[(16,)] * 22]  # Enough of them to time as a model would.
_SAMPLES = 3


def _examples(dtype: torch.dtype) -> tuple[ArgumentOutline, ...]:
    return tuple(ArgumentOutline.packed((_SAMPLES, *shape), dtype) for shape in _SHAPES)


_MASKS = (*(ArgumentOutline.packed(shape, torch.bool) for shape in _SHAPES[:2]), *[None] * 22)
_WEIGHTS = (ArgumentOutline.packed((_SAMPLES,), torch.float32),) * len(_SHAPES)
_GRADS_OF = {dtype: _examples(dtype) for dtype in _DTYPES}

squared_norms = Proven(
    "sum of squares",
    _squared_norms,
    stock.squared_norms,
    lambda grads, _: (_GRADS_OF[grads[0].dtype], _MASKS),
)
weighted_sums = Proven(
    "sum of written gradients",
    _weighted_sums,
    stock.weighted_sums,
    lambda grads, _: (_GRADS_OF[grads[0].dtype], _WEIGHTS),
)

"""A matrix product in blocks, after Goto and van de Geijn (2008).

A block of the second factor is packed as [panels, depth, a tile's columns], and stays in the cache
while the first factor's rows go by. Each result is added up in the same order, whatever the number
of rows or threads.
"""

from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, routine, share
from eachgrad.kernels.cpu.emitting import Register, loop, unrolled
from eachgrad.kernels.cpu.matmul_sizes import COLUMNS, DEPTH, ROWS, SCRATCH, STRIP, VECTORS, Product
from eachgrad.kernels.cpu.products import accumulate, interleave

_AHEAD = 8  # rows, in packing: they lie too far apart for the hardware to guess
_LINE = 16  # values in a cache line
_TILE_VECTORS, _DEPTH_VECTORS = ROWS * VECTORS, DEPTH // 4  # at most


@unrolled
def _tile_width(like: Any) -> Any:
    return VECTORS * like.lanes


@unrolled
def _tile(
    first: Any, strides: Any, rows: Any, panel: Any, depth: Any, before: Any, after: Any
) -> None:
    """after = before + first @ panel. Those two are each a pointer and the stride of its rows."""
    places = range(0, _tile_width(panel), panel.lanes)
    starts = [first + v.smaller(rows - 1, rows.like(i)) * strides[0] for i in range(ROWS)]
    totals = [[Register(panel.like(0)) for _ in places] for _ in starts]
    for i in range(ROWS):
        for place in range(0, _tile_width(panel), _LINE):
            v.prefetch(after[0] + after[1] * i, place)
    for k in loop(depth):
        right = [panel + k * _tile_width(panel) + place for place in places]
        accumulate(totals, [start + k * strides[1] for start in starts], right)
    for i, row in enumerate(totals):
        for place, total in zip(places, row, strict=True):
            added = total.get() + v.load(before[0] + before[1] * i, place)
            v.store(after[0] + after[1] * i, place, added)


@routine
def _copy_rows(
    source: Any, stride: int, rows: int, count: int, scales: Any, target: Any, width: int
) -> None:
    """Pack `count` values of each row, times its scale, into panels [rows, width]."""
    v.keep_small(source)
    lanes = v.lanes(source)
    for k in range(rows):
        row, scale = v.shifted(source, k * stride), v.broadcast(scales, k)
        for start in range(0, count, width):
            panel = v.shifted(target, start * DEPTH + k * width)
            for j in range(0, width, lanes):
                v.prefetch(row, _AHEAD * stride + start + j)
                v.store(panel, j, v.load_part(row, start + j, count - start - j) * scale)


@routine
def _copy_columns(source: Any, stride: int, rows: int, count: int, target: Any) -> None:
    """The same for `count` columns, each of which lies in one piece, without scales."""
    v.keep_small(source)
    lanes, width = v.lanes(source), _tile_width(source)
    for j in range(0, count + -count % width, lanes):
        panel = v.shifted(target, (j - j % width) * DEPTH + j % width)
        for k in range(0, rows, lanes):
            a, b = v.shifted(source, j * stride + k), v.shifted(panel, k * width)
            for line in range(lanes):
                v.prefetch(source, (j + lanes + line) * stride + k)
            if count - j >= lanes and rows - k >= lanes:
                interleave(a, stride, b, width, None, None)
            else:
                interleave(a, stride, b, width, count - j, rows - k)


@routine
def _multiply_rows(
    first: Any,
    strides: tuple[int, int],
    sizes: tuple[int, int, int],
    block: Any,
    before: Any,
    before_stride: int,
    result: Any,
    stride: int,
) -> None:
    """result = before + first @ block, for at most a tile's rows."""
    v.keep_small(first)
    (rows, depth, columns), lanes, width = sizes, v.lanes(first), _tile_width(first)
    edge = v.stack(_TILE_VECTORS, first)
    for start in range(0, columns, width):
        old, new = (v.shifted(before, start), before_stride), (v.shifted(result, start), stride)
        is_whole = rows == ROWS and columns - start >= width
        if not is_whole:
            v.clear(edge, 0, _TILE_VECTORS)
            old = new = edge, width
        _tile(first, strides, rows, v.shifted(block, start * DEPTH), depth, old, new)
        for i in range(0 if is_whole else rows):
            for j in range(start, min(start + width, columns), lanes):
                added = v.load(edge, i * width + j - start)
                added += v.load_part(before, i * before_stride + j, columns - j)
                v.store_part(result, i * stride + j, added, columns - j)


@Kernel
def multiply(
    part: int,
    parts: int,
    first: Any,
    second: Any,
    bias: Any,
    scales: Any,
    result: Any,
    scratch: Any,
    sizes: Product,
) -> None:
    """Each part fills a rectangle of the contiguous result."""
    v.keep_small(first)
    lanes, width, across = v.lanes(first), _tile_width(first), sizes.column_parts
    top, bottom = share((sizes.rows + ROWS - 1) // ROWS, part // across, parts // across)
    top, bottom = top * ROWS, min(bottom * ROWS, sizes.rows)
    left, right = share((sizes.columns + width - 1) // width, part % across, across)
    left, right = left * width, min(right * width, sizes.columns)
    block = v.shifted(scratch, part * SCRATCH)
    strip, ones = v.shifted(block, DEPTH * COLUMNS), v.stack(_DEPTH_VECTORS, first)
    for k in range(0, DEPTH, lanes):
        v.store(ones, k, 1.0)
    row_stride, depth_stride = sizes.first_row_stride, sizes.first_depth_stride
    blocks = (right - left + COLUMNS - 1) // COLUMNS
    runs = (sizes.depth + DEPTH - 1) // DEPTH
    for number in range(blocks if bottom > top else 0):
        column, end = share((right - left + width - 1) // width, number, blocks)
        column, end = left + column * width, min(left + end * width, right)
        for run in range(runs):
            k, last = share(sizes.depth, run, runs)
            source = v.shifted(second, k * sizes.second_depth_stride)
            source = v.shifted(source, column * sizes.second_column_stride)
            if sizes.second_column_stride == 1:
                own = v.shifted(scales, k) if sizes.is_scaled else ones
                pitch = sizes.second_depth_stride
                _copy_rows(source, pitch, last - k, end - column, own, block, width)
            else:
                _copy_columns(source, sizes.second_column_stride, last - k, end - column, block)
            for row in range(top, bottom, ROWS):
                source = v.shifted(first, row * row_stride + k * depth_stride)
                strides = row_stride, depth_stride
                if depth_stride == 1:
                    for i in range(ROWS, 2 * ROWS):
                        for j in range(0, last - k, _LINE):
                            v.prefetch(source, i * row_stride + j)
                else:
                    if (row - top) % STRIP == 0:
                        count = min(STRIP, bottom - row)
                        _copy_rows(source, depth_stride, last - k, count, ones, strip, STRIP)
                    source, strides = v.shifted(strip, (row - top) % STRIP), (row_stride, STRIP)
                target = v.shifted(result, row * sizes.columns + column)
                before, pitch = (target, sizes.columns) if run else (v.shifted(bias, column), 0)
                tile = min(ROWS, bottom - row), last - k, end - column
                _multiply_rows(source, strides, tile, block, before, pitch, target, sizes.columns)

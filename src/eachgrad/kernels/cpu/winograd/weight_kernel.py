"""Weight gradients of groups of samples, consumed block by block while they are in the cache.

A block is [16 outputs, 9 taps, 16 inputs]. A blocked weight is [output panels, depth, input
panels, block], with zeros in the channels that fill up a panel.
"""

from typing import Any

import numpy as np

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, claim, routine, share
from eachgrad.kernels.cpu.emitting import Register, loop, unrolled
from eachgrad.kernels.cpu.products import accumulate, rows_in_registers
from eachgrad.kernels.cpu.winograd.layout import (
    BLOCK,
    DENSE,
    MASKED_NORMS,
    PANEL,
    PIECE_TILES,
    POINTS,
    PRODUCTS_STRIDE,
    SQUARES,
    Image,
    Tiling,
    WeightWork,
)
from eachgrad.kernels.cpu.winograd.pieces import locate, transform_inputs, transform_outputs
from eachgrad.kernels.cpu.winograd.transforms import to_taps, transform_square


def _add_rows(
    rows: range, outputs: Any, inputs: Any, tiling: Any, tiles: Any, sums: tuple[Any, Any, Any]
) -> None:
    products, before, after = sums
    lanes, vectors = inputs.lanes, PANEL // inputs.lanes
    for point in loop(tiles.integer(POINTS)):
        g, x = outputs + point * tiling.point_stride, inputs + point * tiling.point_stride
        totals = [[Register(x.like(0)) for _ in range(vectors)] for _ in rows]
        for tile in loop(tiles):
            left = [
                g + tiling.vector_stride * (r // lanes) + tile * lanes + r % lanes for r in rows
            ]
            right = [x + tiling.vector_stride * j + tile * lanes for j in range(vectors)]
            accumulate(totals, left, right)
        for i, total in enumerate(total for row in totals for total in row):
            v.store(products + point * PRODUCTS_STRIDE, i * lanes, total.get())
    for row in loop(tiles.integer(len(rows))):
        for vector in loop(tiles.integer(vectors)):
            source = products + (row * PANEL + vector * lanes)
            _add_taps(source, before, after, (row + rows.start) * (9 * PANEL) + vector * lanes)


def _add_taps(products: Any, before: Any, after: Any, start: Any) -> None:
    def write(row: int, column: int, value: Any) -> None:
        offset = (3 * row + column) * PANEL
        v.store(after + start, offset, v.load(before + start, offset) + value)

    transform_square(
        to_taps, 6, lambda i, j: v.load(products, (6 * i + j) * PRODUCTS_STRIDE), write
    )


@unrolled
def _add_block(outputs: Any, inputs: Any, tiling: Any, tiles: Any, sums: Any) -> None:
    """after = before + the block of two transformed panels. `sums` is (products, before, after)."""
    step = rows_in_registers(inputs.lanes)
    for first in range(0, PANEL, step):
        _add_rows(range(first, min(first + step, PANEL)), outputs, inputs, tiling, tiles, sums)


@unrolled
def _squared_norm(block: Any, keep: Any) -> Any:
    chains = [Register(block.like(0)) for _ in range(4)]
    for step in loop(block.integer(BLOCK // (len(chains) * block.lanes))):
        for i, chain in enumerate(chains):
            offset = (step * len(chains) + i) * block.lanes
            value = v.load(block, offset)
            value = value if keep is None else v.kept(value, keep, offset)
            chain.set(chain.get() + value * value)
    return v.total(sum(chain.get() for chain in chains))


@routine
def _unblock(block: Any, target: Any, outputs: int, inputs: int, work: WeightWork) -> None:
    """Copy a block's first outputs and inputs to a gradient in the weight's own layout."""
    v.keep_small(block)
    taps = 9 * work.depth
    for o in range(min(outputs, PANEL)):
        source, row = v.shifted(block, o * 9 * PANEL), v.shifted(target, o * work.inputs * taps)
        if inputs >= PANEL:
            v.copy_transposed(source, PANEL, row, taps, 9, PANEL)
        else:
            for i in range(inputs):
                v.copy_values(v.shifted(source, i), PANEL, v.shifted(row, i * taps), 1, 9)


@Kernel
def weight_gradients(
    part: int,
    parts: int,
    x: Any,
    g: Any,
    scales: Any,
    keep: Any,
    result: Any,
    report: Any,
    scratch: Any,
    counter: Any,
    x_image: Image,
    g_image: Image,
    tiling: Tiling,
    work: WeightWork,
) -> None:
    """Sum the gradients of each group's samples, times `scales`, and use that as `work.mode` says.

    DENSE writes it to result[group]. SQUARES adds its square to the blocked weight result[part].
    Every mode adds to report[group, slice, 3]: its squared norm; in MASKED_NORMS, that within the
    blocked mask `keep`; and the sum over tiles of |x|^2 |g|^2, which sets its rounding error.
    """
    v.keep_small(x)
    lanes, zeros = v.lanes(x), v.shifted(scratch, part * work.scratch)
    products = v.shifted(zeros, BLOCK)
    stage = v.shifted(products, POINTS * PRODUCTS_STRIDE)
    panel_stride = PANEL // lanes * tiling.vector_stride
    columns = work.depth * work.input_panels
    inputs = v.shifted(stage, tiling.stage_size)
    outputs = v.shifted(inputs, columns * panel_stride)
    blocks = v.shifted(outputs, work.slice_panels * panel_stride)
    x_energies, g_energies = v.stack(PIECE_TILES, x), v.stack(PIECE_TILES, x)
    v.clear(zeros, 0, BLOCK // lanes)
    pieces = tiling.depth * tiling.down * tiling.across
    item = part
    while item < work.groups * work.slices:
        group = item // work.slices
        first, last = share(work.samples * pieces, group, work.groups)
        first_panel, last_panel = share(work.output_panels, item % work.slices, work.slices)
        for start in range(first, last, tiling.chunk):
            stop, tiles = min(start + tiling.chunk, last), np.int64(0)
            for piece in range(start, stop):
                place = locate(tiling, piece)
                count = place[4] * place[5]
                v.clear(x_energies, 0, count)
                v.clear(g_energies, 0, count)
                target = v.shifted(inputs, tiles * lanes)
                for tap in range(work.depth):
                    for c in range(0, work.input_panels * PANEL, lanes):
                        transform_inputs(
                            x, x_image, tiling, place, c, tap, stage, target, x_energies
                        )
                        target = v.shifted(target, tiling.vector_stride)
                target, scale = v.shifted(outputs, tiles * lanes), scales[place[0]]
                for c in range(first_panel * PANEL, last_panel * PANEL, lanes):
                    transform_outputs(
                        g, g_image, tiling, place, c, scale, stage, target, g_energies
                    )
                    target = v.shifted(target, tiling.vector_stride)
                for i in range(0, count * lanes, lanes):
                    energy = np.float64(v.total(v.load(x_energies, i)))
                    report[3 * item + 2] += energy * v.total(v.load(g_energies, i))
                tiles += count
            for panel in range(first_panel, last_panel):
                left = v.shifted(outputs, (panel - first_panel) * panel_stride)
                for column in range(columns):
                    index = (panel - first_panel) * columns + column
                    block = v.shifted(blocks, index * work.block_stride)
                    sums = (products, zeros if start == first else block, block)
                    _add_block(left, v.shifted(inputs, column * panel_stride), tiling, tiles, sums)
                    if stop == last:
                        report[3 * item] += _squared_norm(block, None)
                        masked = _consume(block, panel, column, group, part, keep, result, work)
                        report[3 * item + 1] += masked
        # A part's squares must be added up in the same order in every run.
        item = parts + (item if work.mode == SQUARES else claim(counter))


@routine
def _consume(
    block: Any,
    panel: int,
    column: int,
    group: int,
    part: int,
    keep: Any,
    result: Any,
    work: WeightWork,
) -> Any:
    """Use a finished block, and return its masked squared norm if that is wanted."""
    v.keep_small(block)
    columns = work.depth * work.input_panels
    offset = (panel * columns + column) * BLOCK
    if work.mode == DENSE:
        output, tap = panel * PANEL, column // work.input_panels
        channel = (column - tap * work.input_panels) * PANEL
        start = ((group * work.outputs + output) * work.inputs + channel) * work.depth + tap
        target = v.shifted(result, 9 * start)
        _unblock(block, target, work.outputs - output, work.inputs - channel, work)
    elif work.mode == SQUARES:
        target = v.shifted(result, part * work.output_panels * columns * BLOCK + offset)
        for i in range(0, BLOCK, v.lanes(block)):
            value = v.load(block, i)
            v.store(target, i, v.load(target, i) + value * value)
    elif work.mode == MASKED_NORMS:
        return _squared_norm(block, v.shifted(keep, offset))
    return 0.0

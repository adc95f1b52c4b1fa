"""The input's gradient: the output's gradient, convolved with the flipped and transposed weight.

A transformed run of the weight is [points, some of depth x outputs, 16 inputs], with the outputs
filled up with zeros to whole vectors. The forward pass is the same sum over the weight as it lies,
so there "outputs" are the channels that are read, and "inputs" those that are written.
"""

from typing import Any

import numpy as np

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, claim, routine, share
from eachgrad.kernels.cpu.emitting import Register, loop, unrolled
from eachgrad.kernels.cpu.products import accumulate, rows_in_registers
from eachgrad.kernels.cpu.winograd.layout import LINE, PANEL, POINTS, TILE, Image, InputWork, Tiling
from eachgrad.kernels.cpu.winograd.pieces import PiecePlace, locate, transform_inputs, unstage
from eachgrad.kernels.cpu.winograd.transforms import from_taps, to_outputs, transform_square

_ROWS_AHEAD = 4


@unrolled
def _transform_taps(taps: Any, step: Any, target: Any, stride: Any) -> None:
    """Transform one vector of nine taps, which lie `step` apart."""
    transform_square(
        from_taps,
        3,
        lambda row, column: v.load(taps, step * (3 * row + column)),
        lambda row, column, value: v.store(target + stride * (6 * row), stride * column, value),
    )


@routine
def _transform_run(weight: Any, panel: int, first: int, work: InputWork, target: Any) -> None:
    """Transform a panel's run of vectors of outputs, numbered through the kernel's depth."""
    v.keep_small(weight)
    lanes, taps, size = v.lanes(weight), v.stack(9 * 4, weight), 9 * work.depth
    outputs, stride = work.output_vectors * lanes, work.run * lanes * PANEL + LINE
    tap, output = divmod(first * lanes, outputs)
    for row in range(min(work.run, work.depth * work.output_vectors - first) * lanes):
        inputs = min(PANEL, work.inputs - panel * PANEL) if output < work.outputs else 0
        if work.is_forward:
            apart, first_tap, step = work.outputs * size, 0, PANEL
            source = v.shifted(weight, panel * PANEL * apart + output * size + 9 * tap)
        else:
            apart, first_tap, step = size, 8 * PANEL, -PANEL
            last = (output * work.inputs + panel * PANEL + 1) * size - 9
            source = v.shifted(weight, last - 9 * tap)
            for line in range(0, PANEL * size, LINE):  # too far apart for the hardware to guess
                v.prefetch(source, _ROWS_AHEAD * work.inputs * size + line)
        if inputs == PANEL:
            v.copy_transposed(source, apart, taps, PANEL, PANEL, 9)
        else:
            v.clear(taps, 0, 9 * PANEL // lanes)
            for i in range(inputs):
                v.copy_values(v.shifted(source, i * apart), 1, v.shifted(taps, i), PANEL, 9)
        for i in range(0, PANEL, lanes):
            place = v.shifted(target, row * PANEL + i)
            _transform_taps(v.shifted(taps, first_tap + i), step, place, stride)
        tap, output = (tap, output + 1) if output + 1 < outputs else (tap + 1, 0)


@unrolled
def _most_rows(like: Any) -> Any:
    return rows_in_registers(like.lanes)


@unrolled
def _multiply(
    rows: Any, tiles: Any, stride: Any, weights: Any, count: Any, before: Any, target: Any
) -> None:
    """At one point, add `rows` tiles times a weight panel over `count` vectors of channels."""
    lanes = tiles.lanes
    places = [range(row * PANEL, (row + 1) * PANEL, lanes) for row in range(rows)]
    totals = [[Register(v.load(before, place)) for place in row] for row in places]
    for vector in loop(count):
        g, w = tiles + vector * stride, weights + vector * (lanes * PANEL)
        for lane in range(lanes):
            right = [w + (lane * PANEL + j) for j in range(0, PANEL, lanes)]
            accumulate(totals, [g + (row * lanes + lane) for row in range(rows)], right)
    for i, total in enumerate(total for row in totals for total in row):
        v.store(target, i * lanes, total.get())


@routine
def _multiply_run(
    transformed: Any,
    weights: Any,
    first: int,
    tiles: int,
    tiling: Tiling,
    work: InputWork,
    products: Any,
) -> None:
    """Add a run to products[points, tiles, 16 inputs]; the first run overwrites them."""
    v.keep_small(weights)
    lanes, most = v.lanes(weights), _most_rows(weights)
    count, stride = min(work.run, work.depth * work.output_vectors - first), tiling.vector_stride
    zeros, transformed = v.stack(PANEL, weights), v.shifted(transformed, first * stride)
    v.clear(zeros, 0, PANEL)
    for point in range(POINTS):
        w, tile = v.shifted(weights, point * (work.run * lanes * PANEL + LINE)), 0
        while tile < tiles:
            g = v.shifted(transformed, point * tiling.point_stride + tile * lanes)
            target, left = (
                v.shifted(products, point * work.tiles_stride + tile * PANEL),
                tiles - tile,
            )
            before = target if first else zeros
            if left >= most and left != most + 2:
                _multiply(most, g, stride, w, count, before, target)
                tile += most
            elif left >= 4:
                _multiply(4, g, stride, w, count, before, target)
                tile += 4
            else:
                _multiply(1, g, stride, w, count, before, target)
                tile += 1


@unrolled
def _restore_tile(products: Any, stride: Any, corner: Any, pitch: Any) -> None:
    transform_square(
        to_outputs,
        6,
        lambda row, column: v.load(products + stride * (6 * row), stride * column),
        lambda row, column, value: v.store(corner + pitch * row, column * corner.lanes, value),
    )


@routine
def _restore_piece(products: Any, stride: int, place: PiecePlace, stage: Any) -> Any:
    """Stage one vector of channels of a piece's result. Return the stride of its rows."""
    v.keep_small(stage)
    lanes = v.lanes(stage)
    pitch = (TILE * place[5] + lanes) * lanes
    for row in range(place[4]):
        for column in range(place[5]):
            corner = v.shifted(stage, TILE * (row * pitch + column * lanes))
            _restore_tile(products, stride, corner, pitch)
            products = v.shifted(products, PANEL)
    return pitch


@Kernel
def input_gradients(
    part: int,
    parts: int,
    g: Any,
    weight: Any,
    result: Any,
    scratch: Any,
    counter: Any,
    g_image: Image,
    image: Image,
    tiling: Tiling,
    work: InputWork,
    preparing: bool,
) -> None:
    """Fill `result`. If `work.panel_stride` is set, a `preparing` call must come first.

    The transformed weight, which all parts then share, is at the start of `scratch`.
    """
    v.keep_small(g)
    lanes, shared = v.lanes(g), work.panel_stride > 0
    if preparing:
        first_panel, last_panel = share(work.input_panels, part, parts)
        for panel in range(first_panel, last_panel):
            _transform_run(weight, panel, 0, work, v.shifted(scratch, panel * work.panel_stride))
        return
    stage = v.shifted(scratch, work.input_panels * work.panel_stride + part * work.scratch)
    products = v.shifted(stage, tiling.stage_size)
    transformed = v.shifted(products, POINTS * work.tiles_stride)
    own_run = v.shifted(transformed, work.depth * work.output_vectors * tiling.vector_stride)
    pieces = work.samples * tiling.depth * tiling.down * tiling.across
    item = part
    while item < work.groups * work.slices:
        start, stop = share(pieces, item // work.slices, work.groups)
        first_panel, last_panel = share(work.input_panels, item % work.slices, work.slices)
        tiles = np.int64(0)
        for piece in range(start, stop):
            place, target = locate(tiling, piece), v.shifted(transformed, tiles * lanes)
            for tap in range(work.depth):
                for channel in range(0, work.output_vectors * lanes, lanes):
                    transform_inputs(g, g_image, tiling, place, channel, tap, stage, target, None)
                    target = v.shifted(target, tiling.vector_stride)
            tiles += place[4] * place[5]
        for panel in range(first_panel, last_panel):
            weights = v.shifted(scratch, panel * work.panel_stride) if shared else own_run
            for run in range(0, work.depth * work.output_vectors, work.run):
                if not shared:
                    _transform_run(weight, panel, run, work, weights)
                _multiply_run(transformed, weights, run, tiles, tiling, work, products)
            source = products
            for piece in range(start, stop):
                place = locate(tiling, piece)
                for i in range(0, min(PANEL, work.inputs - panel * PANEL), lanes):
                    pitch = _restore_piece(v.shifted(source, i), work.tiles_stride, place, stage)
                    unstage(stage, pitch, result, image, place, panel * PANEL + i)
                source = v.shifted(source, place[4] * place[5] * PANEL)
        item = parts + claim(counter)

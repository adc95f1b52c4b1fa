"""The gradient of a maximum over windows of 2 x 2, or 2 x 2 x 2, which it finds again."""

import math
from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, share
from eachgrad.kernels.cpu.emitting import Register, Symbol, loop, unrolled


def _read_pairs(row: Symbol, count: Symbol | None) -> list[Symbol]:
    """The left values of a vector's worth of windows, and the right ones."""
    lanes = row.lanes
    low, high = (
        v.load(row, at) if count is None else v.load_part(row, at, 2 * count - at)
        for at in (0, lanes)
    )
    return [low.shuffled(high, range(side, 2 * lanes, 2)) for side in (0, 1)]


def _write_pairs(row: Symbol, left: Symbol, right: Symbol, count: Symbol | None) -> None:
    lanes = row.lanes
    for at in (0, lanes):
        both = left.shuffled(right, [(at + k) // 2 + k % 2 * lanes for k in range(lanes)])
        if count is None:
            v.store(row, at, both)
        else:
            v.store_part(row, at, both, 2 * count - at)


@unrolled
def _route(x: Any, g: Any, result: Any, strides: Any, planes: Any, count: Any) -> None:
    """For a vector of windows, or `count`. As in torch, the first maximum or the last NaN wins."""
    builder, (row_stride, plane_stride) = x.builder, strides
    best, winner = Register(x.like(-math.inf)), Register(x.like(0))
    for plane in loop(planes):
        rows = [x + (plane * plane_stride + row * row_stride) for row in (0, 1)]
        for place, value in enumerate(value for row in rows for value in _read_pairs(row, count)):
            is_larger = builder.fcmp_ordered(">", value.value, best.get().value)
            wins = builder.or_(is_larger, builder.fcmp_unordered("uno", value.value, value.value))
            for held, new in ((best, value), (winner, x.like(4 * plane + place))):
                held.set(new.holding(builder.select(wins, new.value, held.get().value)))
    grads = v.load(g, 0) if count is None else v.load_part(g, 0, count)
    for plane in loop(planes):
        for row in (0, 1):
            misses = (winner.get() - (4 * plane + 2 * row + side) for side in (0, 1))
            left, right = (v.where_less(miss * miss, 0.5, grads, 0) for miss in misses)
            _write_pairs(result + (plane * plane_stride + row * row_stride), left, right, count)


@Kernel
def route_to_maxima(
    part: int, parts: int, x: Any, g: Any, result: Any, sizes: tuple[int, int, int, int]
) -> None:
    """All are contiguous. g is [images, height, width], and each image pools `planes` of x's."""
    (images, planes, height, width), lanes = sizes, v.lanes(x)
    strides = 2 * width, 4 * width * height
    first, last = share(images, part, parts)
    for image in range(first, last):
        for row in range(height):
            for column in range(0, width, lanes):
                start = image * planes * strides[1] + 2 * (row * strides[0] + column)
                source, target = v.shifted(x, start), v.shifted(result, start)
                grads = v.shifted(g, (image * height + row) * width + column)
                if width - column >= lanes:
                    _route(source, grads, target, strides, planes, None)
                else:
                    _route(source, grads, target, strides, planes, width - column)

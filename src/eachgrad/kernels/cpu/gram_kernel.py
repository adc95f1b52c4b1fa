"""The tuned twin of the sums in `gram`: half of each symmetric matrix, kept in the cache."""

from typing import Any

import numpy as np

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, routine, share
from eachgrad.kernels.cpu.emitting import PointerType, Register, Symbol, loop, unrolled
from eachgrad.kernels.cpu.gram_sizes import RUN, SPARE, STAGE_PITCH, Factor
from eachgrad.kernels.cpu.products import interleave
from eachgrad.kernels.stock.gram import HUGE

_DOWN, _ACROSS = 3, 4  # inner products at once: twelve sums and four operands fill AVX2's registers
_BAND = 12  # staged rows that stay in the first-level cache while the others go by


def _lane_sums(four: list[Symbol]) -> Symbol:
    """A vector of four lanes: the sum of each vector's lanes."""
    lanes = four[0].lanes
    evens = [quad + k for quad in range(0, lanes, 4) for k in (0, 2, lanes, lanes + 2)]

    def paired(a: Symbol, b: Symbol) -> Symbol:
        return a.shuffled(b, evens) + a.shuffled(b, [lane + 1 for lane in evens])

    sums = paired(paired(*four[:2]), paired(*four[2:]))
    while (half := sums.lanes // 2) >= 4:
        sums = sums.shuffled(sums, range(half)) + sums.shuffled(sums, range(half, 2 * half))
    return sums


@unrolled
def _add_block(down: Any, across: Any, steps: Any, block: Any, pitch: Any) -> None:
    """Add the inner products of staged rows, each `steps` vectors long, to a block."""
    totals = [[Register(down.like(0)) for _ in range(_ACROSS)] for _ in range(_DOWN)]
    for step in loop(steps):
        held = [v.load(down + step * down.lanes, i * STAGE_PITCH) for i in range(_DOWN)]
        for j in range(_ACROSS):
            vector = v.load(across + step * down.lanes, j * STAGE_PITCH)
            for row, other in zip(totals, held, strict=True):
                row[j].set(row[j].get() + other * vector)
    quads = block.holding(block.value, PointerType(block.kind.dtype, _ACROSS))
    for i, row in enumerate(totals):
        v.store(quads, pitch * i, v.load(quads, pitch * i) + _lane_sums([t.get() for t in row]))


@routine
def _stage(source: Any, factor: Factor, count: int, stage: Any) -> None:
    """Copy `count` values of each position to a row of the stage, filled up to whole vectors."""
    v.keep_small(source)
    lanes, stride = v.lanes(source), factor.value_stride
    if stride == 1:
        for position in range(factor.positions):
            row = v.shifted(source, position * factor.position_stride)
            for i in range(0, count, lanes):
                v.prefetch(row, 2 * factor.position_stride + i)
                v.store(stage, position * STAGE_PITCH + i, v.load_part(row, i, count - i))
        return
    for i in range(0, count, lanes):
        for position in range(0, factor.positions, lanes):
            a = v.shifted(source, i * stride + position)
            b, left = v.shifted(stage, position * STAGE_PITCH + i), factor.positions - position
            if left >= lanes and count - i >= lanes:
                interleave(a, stride, b, STAGE_PITCH, None, None)
            else:
                interleave(a, stride, b, STAGE_PITCH, count - i, left)


@routine
def _upper_gram(data: Any, factor: Factor, n: int, stage: Any, gram: Any) -> None:
    """Fill sample n's Gram matrix from the diagonal up. The last spare row and column are zero."""
    v.keep_small(data)
    positions, pitch, lanes = factor.positions, factor.positions + SPARE, v.lanes(data)
    v.clear(gram, 0, (pitch * pitch + lanes - 1) // lanes)
    v.clear(stage, positions * STAGE_PITCH, _DOWN * STAGE_PITCH // lanes)
    for start in range(0, factor.width, RUN):
        count = min(RUN, factor.width - start)
        _stage(
            v.shifted(data, n * factor.sample_stride + start * factor.value_stride),
            factor,
            count,
            stage,
        )
        steps = (count + lanes - 1) // lanes
        for band in range(0, positions, _BAND):
            for j in range(band, positions, _ACROSS):
                across = v.shifted(stage, j * STAGE_PITCH)
                for i in range(band, min(band + _BAND, j + _ACROSS, positions), _DOWN):
                    down = v.shifted(stage, i * STAGE_PITCH)
                    _add_block(down, across, steps, v.shifted(gram, i * pitch + j), pitch)


@routine
def _patch_row(
    pixels: Any, pitch: int, taps: Any, shape: tuple[int, int], i: int, row: Any
) -> None:
    """Row i of the patches' Gram matrix, from the diagonal on."""
    v.keep_small(pixels)
    tap_count, positions = shape
    for j in range(i, positions):
        row[j] = 0
    for tap in range(tap_count):
        read = v.shifted(taps, tap * positions)
        products = v.shifted(pixels, read[i] * pitch)
        for j in range(i, positions):
            row[j] += products[read[j]]


@Kernel
def gram_sums(
    part: int,
    parts: int,
    left: Any,
    right: Any,
    taps: Any,
    sums: Any,
    scratch: Any,
    left_factor: Factor,
    right_factor: Factor,
    sizes: tuple[int, int, int],
) -> None:
    """Fill sums[4, samples]: all the terms, the diagonal ones, their roots, and huge lengths."""
    v.keep_small(left)
    (samples, tap_count, own), positions = sizes, left_factor.positions
    pitch, right_pitch = positions + SPARE, right_factor.positions + SPARE
    stage = v.shifted(scratch, part * own)
    a = v.shifted(stage, (max(pitch, right_pitch) + SPARE) * STAGE_PITCH)
    b = v.shifted(a, pitch * (pitch + 2))
    first, last = share(samples, part, parts)
    for n in range(first, last):
        _upper_gram(left, left_factor, n, stage, a)
        _upper_gram(right, right_factor, n, stage, b)
        above = diagonal = roots = huge = 0.0
        for i in range(positions):
            row, other, terms = v.shifted(a, i * pitch), v.shifted(b, i * pitch), v.splat(0, a)
            if tap_count:
                other = stage
                _patch_row(b, right_pitch, taps, (tap_count, positions), i, other)
            for j in range(i + 1, positions, v.lanes(a)):
                terms += v.load_part(row, j, positions - j) * v.load_part(other, j, positions - j)
            above += v.total(terms)
            diagonal += row[i] * other[i]
            roots += np.sqrt(row[i] * other[i])
            if row[i] + other[i] > HUGE:
                huge += np.sqrt(row[i] + other[i])
        sums[3 * samples + n] = huge
        sums[n], sums[samples + n], sums[2 * samples + n] = diagonal + 2 * above, diagonal, roots

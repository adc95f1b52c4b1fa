"""The tuned twin of the sums in `gram`: half of each symmetric matrix, kept in the cache."""

from typing import Any

import numpy as np

from eachgrad.kernels import vectors as v
from eachgrad.kernels.compiling import Kernel, routine, share
from eachgrad.kernels.emitting import PointerType, Register, Symbol, loop, unrolled
from eachgrad.kernels.gram import SPARE, Factor

_DOWN, _ACROSS = 3, 4  # inner products at once: twelve sums and four operands fill AVX2's registers
_RUN = 512  # values of a row at once, so that the rows being reused stay in the first-level cache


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
def _add_block(
    rows: Any, stride: Any, last: Any, corner: Any, steps: Any, rest: Any, gram: Any, pitch: Any
) -> None:
    """Add to a block of `gram` over `steps` vectors and `rest` values. Row `last` fills it up."""
    down, across = (
        [rows + v.smaller(start + k, last) * stride for k in range(size)]
        for start, size in zip(corner, (_DOWN, _ACROSS), strict=True)
    )
    totals = [[Register(rows.like(0)) for _ in across] for _ in down]

    def add(read: Any) -> None:
        held = [read(row) for row in down]
        for j, row in enumerate(across):
            vector = read(row)
            for i, other in enumerate(held):
                totals[i][j].set(totals[i][j].get() + other * vector)

    for step in loop(steps):
        add(lambda row, step=step: v.load(row, step * rows.lanes))
    for _ in loop(v.smaller(rest, rest.like(1))):
        add(lambda row: v.load_part(row, steps * rows.lanes, rest))
    quads = gram.holding(gram.value, PointerType(gram.kind.dtype, _ACROSS))
    for i, row_totals in enumerate(totals):
        at = (corner[0] + i) * pitch + corner[1]
        v.store(quads, at, v.load(quads, at) + _lane_sums([total.get() for total in row_totals]))


@routine
def _upper_gram(rows: Any, factor: Factor, positions: int, gram: Any) -> None:
    """Fill the diagonal of rows rows^T, and all above it."""
    v.keep_small(rows)
    pitch, lanes = positions + SPARE, v.lanes(rows)
    v.clear(gram, 0, (positions + _DOWN) * pitch // lanes + 1)
    for start in range(0, factor.width, _RUN):
        steps, rest = divmod(min(_RUN, factor.width - start), lanes)
        run, last = v.shifted(rows, start), positions - 1
        for i in range(0, positions, _DOWN):
            for j in range(i, positions, _ACROSS):
                _add_block(run, factor.position_stride, last, (i, j), steps, rest, gram, pitch)


@Kernel
def gram_sums(
    part: int,
    parts: int,
    left: Any,
    right: Any,
    sums: Any,
    scratch: Any,
    left_factor: Factor,
    right_factor: Factor,
    shape: tuple[int, int],
) -> None:
    """Fill sums[samples, 3]: all the terms, the diagonal ones, and the diagonal's square roots."""
    v.keep_small(left)
    samples, positions = shape
    pitch = positions + SPARE
    a = v.shifted(scratch, 2 * part * pitch * pitch)
    b = v.shifted(a, pitch * pitch)
    first, last = share(samples, part, parts)
    for n in range(first, last):
        _upper_gram(v.shifted(left, n * left_factor.sample_stride), left_factor, positions, a)
        _upper_gram(v.shifted(right, n * right_factor.sample_stride), right_factor, positions, b)
        above = diagonal = roots = 0.0
        for i in range(positions):
            at, terms = i * pitch, v.splat(0, a)
            for j in range(i + 1, positions, v.lanes(a)):
                terms += v.load_part(a, at + j, positions - j) * v.load_part(
                    b, at + j, positions - j
                )
            above += v.total(terms)
            diagonal += a[at + i] * b[at + i]
            roots += np.sqrt(a[at + i] * b[at + i])
        sums[3 * n], sums[3 * n + 1], sums[3 * n + 2] = diagonal + 2 * above, diagonal, roots

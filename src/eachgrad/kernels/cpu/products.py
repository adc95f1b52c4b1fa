"""Packing operands for a matrix product, and its inner step. Both run at compile time."""

from collections.abc import Sequence
from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.emitting import Register, Symbol, unrolled


def rows_in_registers(lanes: int) -> int:
    """How many rows of 16 sums fit, beside their operands: AVX2 has 16 registers, the others 32."""
    return {4: 4, 8: 6, 16: 16}[lanes]


def accumulate(
    totals: Sequence[Sequence[Register]], left: Sequence[Symbol], right: Sequence[Symbol]
) -> None:
    """totals[i][j] += the number at left[i] times the vector at right[j]."""
    vectors = [v.load(pointer, 0) for pointer in right]
    for row, pointer in zip(totals, left, strict=True):
        number = v.broadcast(pointer, 0)
        for total, vector in zip(row, vectors, strict=True):
            total.set(total.get() + number * vector)


@unrolled
def interleave(
    source: Any, stride: Any, target: Any, target_stride: Any, rows: Any, columns: Any
) -> None:
    """Copy a square of lanes x lanes values, transposed.

    Only `rows` x `columns` are read and the rest are zero, unless those are None.
    """
    lanes = range(source.lanes)
    if rows is None:
        square = [v.load(source, stride * i) for i in lanes]
    else:  # the count is not positive beyond the last row
        counts = [v.smaller(columns, (rows - i) * source.lanes) for i in lanes]
        square = [v.load_part(source, stride * i, counts[i]) for i in lanes]
    for i, column in enumerate(v.transposed(square)):
        v.store(target, target_stride * i, column)

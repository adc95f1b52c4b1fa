"""The inner step of a matrix product whose sums stay in registers. Runs at compile time."""

from collections.abc import Sequence

from eachgrad.kernels import vectors as v
from eachgrad.kernels.emitting import Register, Symbol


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

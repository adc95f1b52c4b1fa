"""The sizes that the Gram kernels and their launchers agree on."""

from typing import NamedTuple

SPARE = 8  # rows and columns beyond a Gram matrix: the kernel's blocks overrun, then zeros
RUN = 384  # values of each position that it stages at once
STAGE_PITCH = RUN + 16  # an odd number of cache lines
WORTH_COMPILING = 1 << 18  # multiplications
MOST_POSITIONS = 256  # or the stage leaves the second-level cache


class Factor(NamedTuple):
    """A [samples, positions, width] tensor, with either positions or values adjacent in memory."""

    positions: int
    width: int
    sample_stride: int
    position_stride: int
    value_stride: int

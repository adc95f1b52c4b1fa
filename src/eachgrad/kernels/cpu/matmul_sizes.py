"""The sizes that the matrix product and its launcher agree on."""

from typing import NamedTuple

ROWS, VECTORS = 6, 4  # of a tile of results, which takes 24 of AVX-512's 32 registers
STRIP = 48  # rows of the first factor packed at once: whole tiles, and whole vectors
DEPTH, COLUMNS = 256, 256  # of a packed block of the second factor, for the second-level cache
SCRATCH = DEPTH * (COLUMNS + STRIP)  # values for each part


class Product(NamedTuple):
    """[rows, depth] times [depth, columns]. One stride of each factor is 1."""

    rows: int
    depth: int
    columns: int
    first_row_stride: int
    first_depth_stride: int
    second_depth_stride: int
    second_column_stride: int
    column_parts: int
    is_scaled: int

"""The transforms to and from the points 0, 1, -1, 2, -2 and infinity, on vectors of channels.

In Lavin and Gray's notation, a convolution is A^T [(G w) * (B^T x)], and so its weight's gradient
is G^T [(A g) * (B^T x)]. These functions run at compile time, on symbols.
"""

from collections.abc import Callable, Sequence

from eachgrad.kernels.cpu.emitting import Symbol

TileLine = Sequence[Symbol]


def from_inputs(x: TileLine) -> TileLine:
    """B^T: six inputs to six points."""
    even, odd = x[4] - 4 * x[2], x[3] - 4 * x[1]
    far_even, far_odd = x[4] - x[2], x[3] - x[1]
    ends = 4 * (x[0] - x[2]) + far_even, (x[5] - x[3]) - 4 * far_odd
    return ends[0], even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, ends[1]


def from_outputs(g: TileLine) -> TileLine:
    """A: four outputs to six points."""
    even, odd, far_even, far_odd = g[0] + g[2], g[1] + g[3], g[0] + 4 * g[2], g[1] + 4 * g[3]
    return g[0], even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, g[3]


def to_outputs(m: TileLine) -> TileLine:
    """A^T: six points to four outputs."""
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m[5]


def from_taps(w: TileLine) -> TileLine:
    """G: three taps to six points."""
    even, far_even = (w[0] + w[2]) * (-1 / 6), w[0] * (1 / 24) + w[2] * (1 / 6)
    odd, far_odd = w[1] * (-1 / 6), w[1] * (1 / 12)
    return w[0] * (1 / 4), even + odd, even - odd, far_even + far_odd, far_even - far_odd, w[2]


def to_taps(m: TileLine) -> TileLine:
    """G^T: six points to three taps."""
    even, far_even = (m[1] + m[2]) * (-1 / 6), m[3] + m[4]
    middle = (m[2] - m[1]) * (1 / 6) + (m[3] - m[4]) * (1 / 12)
    return even + m[0] * (1 / 4) + far_even * (1 / 24), middle, even + far_even * (1 / 6) + m[5]


def transform_square(
    transform: Callable[[TileLine], TileLine],
    side: int,
    read: Callable[[int, int], Symbol],
    write: Callable[[int, int, Symbol], None],
) -> None:
    """Transform the columns of the square read(row, column), then its rows, and write it."""
    columns = [transform([read(row, column) for row in range(side)]) for column in range(side)]
    for row, line in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(transform(line)):
            write(row, column, value)

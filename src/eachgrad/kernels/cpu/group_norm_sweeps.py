"""One pass over a tile of GroupNorm's input: the vector loops of `group_norm`.

A tile is some channels of one sample, at every position. In a planar tile each channel's positions
are adjacent; in an interleaved (channels-last) one each position's channels are. A sweep applies
one step to every value. The step gets its channel's coefficients from a table, and gives a value to
store, two terms to add up by channel, or both.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from eachgrad.kernels.cpu import streams, vectors
from eachgrad.kernels.cpu.compiling import routine
from eachgrad.kernels.cpu.emitting import INT32, Register, Symbol, loop, unrolled
from eachgrad.kernels.cpu.vectors import keep_small, lanes, shifted


class Tile(NamedTuple):
    channels: int
    positions: int
    stride: int  # from one position to the next if interleaved, else 0
    columns: int  # of the table and the sums: `channels`, and room for a vector to overshoot


# The table's rows. Every step starts from x − pivot, which is exact for x near the pivot.
PIVOT, SCALE, SHIFT, SLOPE, FIRST_SUM, SECOND_SUM = range(6)
TABLE_ROWS = 6
# The steps, in the order of `_STEPS`. To the last two, add the activation's index in `ACTIVATIONS`.
MOMENTS, INPUT_GRAD, NORMALISE, GRAD_SUMS = 0, 1, 2, 5
ACTIVATIONS = (None, "relu", "silu")
# How many terms a float32 lane adds up before its sum moves to float64.
_BLOCK = 64
_REREAD_BLOCK = 1 << 15  # values
# Vectors that go through a step in lockstep, to hide the latency of SiLU's long chain.
_BUNDLE = 4

# Adding this rounds a float32 to a whole number, and leaves its biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# The minimax polynomial for 2^f between −1/2 and 1/2, highest power first. It errs by 1e-7.
_EXP2 = (0.00132647271, 0.00967151286, 0.0555073375, 0.240222421, 0.693146978, 1.0)

_Read = Callable[[], Symbol]
_Row = Callable[[int], Symbol]
_Outcome = tuple[Symbol | None, Sequence[Symbol]]


def _one_plus_exp_minus(z: Symbol) -> Symbol:
    """1 + e^−z, to 2e-7 and z's own rounding. It takes fewer steps than `vectors.exp`."""
    power = vectors.at_most(vectors.at_least(z, -87.0), 87.0) * -math.log2(math.e)
    rounded: Symbol = power + _ROUNDER
    fraction = power + (_ROUNDER - rounded)
    series = reduce(lambda total, term: total * fraction + term, _EXP2[1:], z.like(_EXP2[0]))
    words = ir.VectorType(INT32, z.lanes)
    exponent = z.builder.shl(z.builder.bitcast(rounded.value, words), words([23] * z.lanes))
    result: Symbol = series * z.holding(z.builder.bitcast(exponent, z.value.type)) + 1.0
    return result


def _moments(centred: Symbol, read_grad: _Read, row: _Row) -> _Outcome:
    return None, (centred, centred * centred)


def _input_grad(centred: Symbol, read_grad: _Read, row: _Row) -> _Outcome:
    return read_grad() * row(SCALE) + (centred * row(SLOPE) + row(SHIFT)), ()


def _normalise(activation: str | None, centred: Symbol, read_grad: _Read, row: _Row) -> _Outcome:
    z = centred * row(SCALE) + row(SHIFT)
    if activation == "silu":
        return z / _one_plus_exp_minus(z), ()
    return vectors.at_least(z, 0.0) if activation else z, ()


def _grad_sums(activation: str | None, centred: Symbol, read_grad: _Read, row: _Row) -> _Outcome:
    """Take the gradient back through the activation, and store it for `_input_grad`."""
    grad, z = read_grad(), centred * row(SCALE) + row(SHIFT)
    if activation == "silu":
        sigmoid = 1.0 / _one_plus_exp_minus(z)
        grad = grad * sigmoid * (1.0 + z * (1.0 - sigmoid))
    elif activation == "relu":
        grad = vectors.where_less(z.like(0.0), z, grad, 0.0)
    return grad if activation else None, (grad, grad * centred)


_Step = Callable[[Symbol, _Read, _Row], _Outcome]
_STEPS: list[_Step] = [
    _moments,
    _input_grad,
    *(partial(_normalise, activation) for activation in ACTIVATIONS),
    *(partial(_grad_sums, activation) for activation in ACTIVATIONS),
]


@routine
def sweep(step: int, x: Any, grad: Any, out: Any, table: Any, sums: Any, tile: Tile) -> None:
    """Apply a step to the tile, and leave its terms' totals in `sums`, float64 [2, columns].

    `x`, `grad` and `out` point to the tile's first value. `grad` may be `out`.
    """
    keep_small(table)
    columns = tile.columns
    for column in range(2 * columns):
        sums[column] = 0.0
    if tile.stride:
        # A step without terms is a second reading, and the tile's end is likeliest to be in cache.
        rereads = INPUT_GRAD <= step < GRAD_SUMS
        block = _REREAD_BLOCK // tile.channels + 1 if rereads else _BLOCK
        for done in range(0, tile.positions, block):
            count = min(block, tile.positions - done)
            first = tile.positions - done - count if rereads else done
            _across_channels(step, (x, grad, out), table, tile, first, count)
            for column in range(2 * columns):
                sums[column] += table[FIRST_SUM * columns + column]
                table[FIRST_SUM * columns + column] = 0.0
    else:
        block = _BLOCK * _BUNDLE * lanes(x)
        together = tile.channels if tile.positions <= block else 1
        for channel in range(0, tile.channels, together):
            own = shifted(table, channel)
            for first in range(0, tile.positions, block):
                start, length = channel * tile.positions + first, min(block, tile.positions - first)
                _along_channels(step, (x, grad, out), own, tile, start, together, length)
                for index in range(together):
                    sums[channel + index] += own[FIRST_SUM * columns + index]
                    sums[columns + channel + index] += own[SECOND_SUM * columns + index]


@unrolled
def _across_channels(code: Any, data: Any, table: Any, tile: Any, first: Any, count: Any) -> None:
    """Each lane is a channel. The terms are added to the table's last two rows."""
    for step in _chosen_step(code):
        for position in loop(count):
            start = (first + position) * tile.stride
            for piece in _pieces(tile.channels, table.lanes):
                own = streams.with_lanes(table + piece.offset, piece.lanes)
                row = partial(_table_row, vectors.load, own, tile)
                for index, term in enumerate(_apply(step, data, start, piece, row), FIRST_SUM):
                    vectors.store(own, index * tile.columns, row(index) + term)


@unrolled
def _along_channels(
    code: Any, data: Any, table: Any, tile: Any, first: Any, count: Any, length: Any
) -> None:
    """Each lane is a position. The terms' totals replace those in the table's last two rows."""
    ones = vectors.stack(1, table)
    vectors.store(ones, 0, 1.0)
    for step in _chosen_step(code):
        for channel in loop(count):
            own, start = table + channel, first + channel * tile.positions
            totals = [Register(table.like(0.0)) for _ in range(2)]
            for piece in _pieces(length, table.lanes):
                row = partial(
                    _table_row, vectors.broadcast, streams.with_lanes(own, piece.lanes), tile
                )
                terms = _apply(step, data, start, piece, row)
                for total, term in zip(totals, terms, strict=False):
                    if piece.valid is not None:
                        term = vectors.where_less(streams.read(ones, piece.valid), 1.0, 0.0, term)
                    total.set(total.get() + _folded(term, table.lanes))
            for index, total in enumerate(totals[: len(terms)], FIRST_SUM):
                place = own + index * tile.columns
                own.builder.store(vectors.total(total.get()).value, place.value)


class _VectorSpan(NamedTuple):
    offset: Symbol
    lanes: int
    valid: Symbol | None  # how many lanes lie inside the run, if not all


def _pieces(length: Symbol, width: int) -> Iterator[_VectorSpan]:
    """Emit the caller's loop body for a run's bundles, its other vectors, and its last lanes."""
    builder, done = length.builder, length.like(0)
    for size in (_BUNDLE * width, width):
        count = length.holding(builder.udiv((length - done).value, length.like(size).value))
        for index in loop(count):
            yield _VectorSpan(done + index * size, size, None)
        done = done + count * size
    with builder.if_then(builder.icmp_signed("<", done.value, length.value)):
        yield _VectorSpan(done, width, length - done)


def _chosen_step(code: Symbol) -> Iterator[_Step]:
    """Emit the caller's loop body once for each step, to run only if `code` names it."""
    for index, step in enumerate(_STEPS):
        chosen = code.builder.icmp_signed("==", code.value, code.like(index).value)
        with code.builder.if_then(chosen):
            yield step


def _apply(
    step: _Step, data: Sequence[Symbol], start: Symbol, piece: _VectorSpan, row: _Row
) -> Sequence[Symbol]:
    x, grad, out = (streams.with_lanes(p + (start + piece.offset), piece.lanes) for p in data)

    def touch(pointer: Symbol) -> Symbol:
        if piece.lanes > data[0].lanes:
            streams.prefetch(pointer)
        return pointer

    def read(pointer: Symbol) -> Symbol:
        return streams.read(touch(pointer), piece.valid)

    value, terms = step(read(x) - row(PIVOT), partial(read, grad), row)
    if value is not None:
        streams.write(touch(out), value, piece.valid)
    return terms


def _table_row(read: Callable[..., Symbol], table: Symbol, tile: Any, index: int) -> Symbol:
    return read(table, index * tile.columns)


def _folded(vector: Symbol, width: int) -> Symbol:
    """Add a bundle's vectors together."""
    while vector.lanes > width:
        low, high = range(vector.lanes // 2), range(vector.lanes // 2, vector.lanes)
        vector = vector.shuffled(vector, low) + vector.shuffled(vector, high)
    return vector

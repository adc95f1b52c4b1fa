"""The vectorised twin of ``gaussian.stock_gaussian``, which also adds, scales and masks."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from eachgrad.kernels.compiling import Kernel, helper
from eachgrad.kernels.emitting import FLOAT, INT32, VectorType, unrolled
from eachgrad.kernels.streams import with_lanes
from eachgrad.kernels.vectors import kept, lanes, load, sqrt, stack, store

_ROOT_HALF = 0x3F3504F3  # The bits of sqrt(1/2) as a float32.
_MANTISSA_BITS = 23


@unrolled
def _side_by_side(pointer: Any) -> Any:
    """The transform is one long chain of dependent steps, so several vectors go side by side."""
    return with_lanes(pointer, 4 * pointer.lanes)


def _integers(like: Any) -> Any:
    return ir.VectorType(INT32, like.lanes)


def _to_floats(like: Any, integers: Any) -> Any:
    floats = like.builder.sitofp(integers, ir.VectorType(FLOAT, like.lanes))
    return like.holding(floats, VectorType(like.lanes))


def _words(pointer: Any, offset: Any, signed: bool) -> Any:
    """A vector of words as floats: the whole word, or its low 31 bits."""
    builder, shape = pointer.builder, _integers(pointer)
    words = builder.load(builder.bitcast((pointer + offset).value, shape.as_pointer()), align=4)
    if not signed:
        words = builder.and_(words, shape([0x7FFFFFFF] * pointer.lanes))
    return _to_floats(pointer, words)


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _log(x: Any) -> Any:
    """With x = m × 2^e and m within a factor sqrt(2) of 1: e log 2 + 2 atanh((m - 1) / (m + 1))."""
    builder, shape = x.builder, _integers(x)
    bits, shift = builder.bitcast(x.value, shape), shape([_MANTISSA_BITS] * x.lanes)
    exponent = builder.ashr(builder.sub(bits, shape([_ROOT_HALF] * x.lanes)), shift)
    m = x.holding(builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), x.value.type))
    ratio = (m - 1) / (m + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / power for power in (1, 3, 5, 7, 9)])
    return _to_floats(x, exponent) * math.log(2) + series


@unrolled
def _box_muller(words: Any, column: Any, columns: Any, deviation: Any, pair: Any) -> None:
    """Write one vector of cosine terms and one of sine terms to ``pair``."""
    high, low = (_words(words, column + columns * row, signed=False) for row in (0, 1))
    radius = sqrt(_log(high * 2.0**-31 + (low + 0.5) * 2.0**-62) * -2) * deviation
    # Taylor series are short for half the angle, which lies within a quarter turn of zero.
    half = (_words(words, column + columns * 2, signed=True) + 0.5) * (math.pi * 2.0**-32)
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(14)]
    square = half * half
    cos, sin = _polynomial(square, terms[0::2]), half * _polynomial(square, terms[1::2])
    store(pair, 0, radius * ((cos - sin) * (cos + sin)))
    store(pair, pair.lanes, radius * (sin * cos * 2))


@unrolled
def _add_vector(values: Any, keep: Any, start: Any, noise: Any, scale: Any) -> None:
    result = (load(values, start) + noise) * scale
    store(values, start, result if keep is None else kept(result, keep, start))


@helper
def _add(values: Any, keep: Any, start: int, count: int, pair: Any, at: int, scale: float) -> None:
    """Add the noise at ``pair[at]`` to one vector of values, or to as many as are left."""
    if start + lanes(values) <= count:
        _add_vector(values, keep, start, load(pair, at), scale)
    else:
        for index in range(start, count):
            dropped = False if keep is None else keep[index] == 0
            values[index] = 0 if dropped else (values[index] + pair[at + index - start]) * scale


@Kernel
def add_noise(
    part: int,
    parts: int,
    values: Any,
    words: Any,
    keep: Any,
    count: int,
    columns: int,
    deviation: float,
    scale: float,
) -> None:
    """One part only: the caller's threads each run the cipher and this on words of their own."""
    wide = _side_by_side(values)
    width, pair = lanes(wide), stack(2, wide)
    for vector in range(columns // width):
        column = vector * width
        _box_muller(_side_by_side(words), column, columns, deviation, pair)
        _add(wide, keep, column, count, pair, 0, scale)
        _add(wide, keep, column + columns, count, pair, width, scale)

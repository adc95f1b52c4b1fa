"""The vectorised twin of ``stock.noise.gaussian``, which also adds, rounds, scales and masks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from eachgrad.kernels.cpu.compiling import Kernel, helper
from eachgrad.kernels.cpu.emitting import FLOAT, INT32, VectorType, unrolled
from eachgrad.kernels.cpu.streams import with_lanes
from eachgrad.kernels.cpu.vectors import kept, lanes, load, shifted, sqrt, stack, store

_ROOT_HALF = 0x3F3504F3  # The bits of sqrt(1/2) as a float32.
_MANTISSA_BITS = 23
_RUN = 16  # Vectors in one round. Two short loops keep the processor busier than one long one.


@unrolled
def _side_by_side(pointer: Any) -> Any:
    """The transform is one long chain of dependent steps, so several vectors go side by side."""
    return with_lanes(pointer, 4 * pointer.lanes)


def _integers(like: Any) -> Any:
    return ir.VectorType(INT32, like.lanes)


def _to_floats(like: Any, integers: Any) -> Any:
    floats = like.builder.sitofp(integers, ir.VectorType(FLOAT, like.lanes))
    return like.holding(floats, VectorType(like.lanes))


def _words(pointer: Any, offset: Any) -> Any:
    address = pointer.builder.bitcast((pointer + offset).value, _integers(pointer).as_pointer())
    return pointer.builder.load(address, align=4)


def _even(function: Callable[[Any], Any], square: Any, reach: float, degree: int) -> Any:
    """``function(x)`` for |x| up to ``reach``, as a polynomial in ``square`` = x².

    Chebyshev's polynomial needs fewer terms than Taylor's for the same error.
    """
    fit = np.polynomial.Chebyshev.interpolate(lambda s: function(np.sqrt(s)), degree, [0, reach**2])
    *lower, highest = map(float, fit.convert(kind=np.polynomial.Polynomial).coef)
    value = square.like(highest)
    for coefficient in reversed(lower):
        value = value * square + coefficient
    return value


def _squared_radius(like: Any, high: Any, low: Any) -> Any:
    """-2 log u. With u = m × 2^e and m near 1, log u = e log 2 + 2 atanh((m - 1) / (m + 1))."""
    builder, shape = like.builder, _integers(like)

    def every(number: int) -> Any:
        return shape([number] * like.lanes)

    # Floats are coarse near 1. Read as signed, the high bits give u - 1 where u is above 1/2.
    high, low = builder.shl(high, every(1)), builder.and_(low, every(0x7FFFFFFF))
    signed = _to_floats(like, high) * 2.0**-32 + (_to_floats(like, low) * 2.0**-62 + 2.0**-63)
    uniform = builder.select(
        builder.icmp_signed("<", high, every(0)), (signed + 1).value, signed.value
    )
    bits = builder.bitcast(uniform, shape)
    exponent = builder.and_(builder.sub(bits, every(_ROOT_HALF)), every(-(1 << _MANTISSA_BITS)))
    m = signed.holding(builder.bitcast(builder.sub(bits, exponent), uniform.type))
    is_near_one = builder.icmp_signed("==", exponent, every(0))
    ratio = m.holding(builder.select(is_near_one, signed.value, (m - 1).value)) / (m + 1)
    series = _even(lambda x: -4 * np.arctanh(x) / x, ratio * ratio, 3 - math.sqrt(8), degree=3)
    return ratio * series + _to_floats(like, exponent) * (-2 * math.log(2) / 2**_MANTISSA_BITS)


@unrolled
def _store_squared_radius(words: Any, columns: Any, target: Any) -> None:
    store(target, 0, _squared_radius(words, _words(words, 0), _words(words, columns)))


@unrolled
def _box_muller(squared_radius: Any, angles: Any, deviation: Any, pair: Any) -> None:
    """Write one vector of cosine terms and one of sine terms to ``pair``."""
    radius = sqrt(squared_radius) * deviation
    # Polynomials are short for half the angle, which lies within a quarter turn of zero.
    half = _to_floats(angles, _words(angles, 0)) * (math.pi * 2.0**-32) + math.pi * 2.0**-33
    square = half * half
    cos = _even(np.cos, square, math.pi / 2, degree=4)
    twice_sin = half * _even(lambda x: 2 * np.sin(x) / x, square, math.pi / 2, degree=4)
    store(pair, 0, radius * (twice_sin * twice_sin * -0.5 + 1))
    store(pair, pair.lanes, radius * (twice_sin * cos))


@unrolled
def _released(noisy: Any, rounder: Any, scale: Any) -> Any:
    """Round to the last place of ``rounder``, and scale."""
    given = (noisy.like(rounder).value, noisy.value)
    shift = noisy.holding(noisy.intrinsic("copysign.{}", noisy.value.type, *given))
    return (noisy + shift - shift) * scale


@unrolled
def _store_kept(values: Any, keep: Any, start: Any, result: Any) -> None:
    store(values, start, result if keep is None else kept(result, keep, start))


@helper
def _add(
    values: Any, keep: Any, start: int, count: int, noise: Any, rounder: float, scale: float
) -> None:
    """Add a vector of noise to one vector of values, or to as many as are left."""
    if start + lanes(values) <= count:
        result = _released(load(values, start) + load(noise, 0), rounder, scale)
        _store_kept(values, keep, start, result)
    else:
        for index in range(start, count):
            noise[index - start] += values[index]
        store(noise, 0, _released(load(noise, 0), rounder, scale))
        for index in range(start, count):
            dropped = False if keep is None else keep[index] == 0
            values[index] = 0 if dropped else noise[index - start]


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
    rounder: float,
    scale: float,
) -> None:
    """One part only: the caller's threads each run the cipher and this on words of their own."""
    wide = _side_by_side(values)
    width, pair, squares = lanes(wide), stack(2, wide), stack(_RUN, wide)
    for first in range(0, columns, _RUN * width):
        vectors = min(_RUN, (columns - first) // width)
        for vector in range(vectors):
            source = shifted(_side_by_side(words), first + vector * width)
            _store_squared_radius(source, columns, shifted(squares, vector * width))
        for vector in range(vectors):
            column = first + vector * width
            angles = shifted(_side_by_side(words), column + 2 * columns)
            _box_muller(load(squares, vector * width), angles, deviation, pair)
            _add(wide, keep, column, count, pair, rounder, scale)
            _add(wide, keep, column + columns, count, shifted(pair, width), rounder, scale)

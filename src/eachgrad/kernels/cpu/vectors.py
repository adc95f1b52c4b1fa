"""Operations on float32 vectors, for kernels, their helpers and `@unrolled` functions.

Vectors also take +, -, * and /, with each other and with numbers. Offsets count values, not bytes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from eachgrad.kernels.cpu.emitting import (
    FLOAT,
    INT32,
    PointerType,
    Symbol,
    VectorType,
    loop,
    unrolled,
)

_ALIGNMENT = 4  # of a float32: vectors may start anywhere


@unrolled
def lanes(like: Any) -> Any:
    """The vector width of a pointer or vector, as a constant."""
    return like.lanes


@unrolled
def splat(number: Any, like: Any) -> Any:
    """A vector full of `number`, as wide as the pointer or vector `like`."""
    return like.like(number)


@unrolled
def keep_small(like: Any) -> None:
    """Neither inline the calling routine nor unroll its loops, which halves the time to compile."""
    for attribute in ("noinline", "optsize"):
        like.builder.function.attributes.add(attribute)


@unrolled
def shifted(pointer: Any, offset: Any) -> Any:
    return pointer + offset


@unrolled
def stack(vectors: Any, like: Any) -> Any:
    """A pointer to uninitialised room for a literal number of vectors, on the stack."""
    room = cgutils.alloca_once(like.builder, ir.ArrayType(_shape(like), vectors))
    kind = PointerType(types.float32, like.lanes)
    return like.holding(like.builder.bitcast(room, FLOAT.as_pointer()), kind)


@unrolled
def load(pointer: Any, offset: Any) -> Any:
    value = pointer.builder.load(_address(pointer, offset), align=_ALIGNMENT)
    return pointer.holding(value, VectorType(pointer.lanes))


@unrolled
def store(pointer: Any, offset: Any, vector: Any) -> None:
    pointer.builder.store(pointer.like(vector).value, _address(pointer, offset), align=_ALIGNMENT)


@unrolled
def prefetch(pointer: Any, offset: Any) -> None:
    """Start to bring pointer[offset] into the second-level cache. Any address will do."""
    given = ((pointer + offset).value, INT32(0), INT32(2), INT32(1))  # for reading, as data
    pointer.intrinsic("prefetch.p0", ir.VoidType(), *given)


@unrolled
def broadcast(pointer: Any, offset: Any) -> Any:
    """A vector full of pointer[offset]."""
    value = pointer.builder.load((pointer + offset).value)
    return pointer.like(pointer.holding(value, pointer.kind.dtype))


@unrolled
def load_part(pointer: Any, offset: Any, count: Any) -> Any:
    """Read only the first `count` lanes (any integer will do); the rest are zero."""
    mask, shape = _first_lanes(pointer, count), _shape(pointer)
    given = (_address(pointer, offset), INT32(_ALIGNMENT), mask, shape(None))
    value = pointer.intrinsic("masked.load.{}.p0", shape, *given)
    return pointer.holding(value, VectorType(pointer.lanes))


@unrolled
def store_part(pointer: Any, offset: Any, vector: Any, count: Any) -> None:
    """Write only the first `count` lanes. This is slow on some processors: keep it for edges."""
    given = (vector.value, _address(pointer, offset), INT32(_ALIGNMENT))
    pointer.intrinsic("masked.store.{}.p0", ir.VoidType(), *given, _first_lanes(pointer, count))


@unrolled
def clear(pointer: Any, offset: Any, count: Any) -> None:
    """Write `count` vectors of zeros."""
    for index in loop(pointer.integer(count)):
        # Negative, or the loop would become a call to memset, which is slow for a vector or two.
        store(pointer + offset, index * pointer.lanes, -0.0)


@unrolled
def copy_values(source: Any, stride: Any, target: Any, target_stride: Any, count: Any) -> None:
    """Copy a literal number of values, one at a time."""
    for i in range(count):
        value = source.builder.load((source + i * stride).value)
        source.builder.store(value, (target + i * target_stride).value)


@unrolled
def copy_transposed(
    source: Any, stride: Any, target: Any, target_stride: Any, rows: Any, columns: Any
) -> None:
    """target[j, i] = source[i, j], for literal numbers of rows and columns."""
    width = source.lanes
    for top, left in itertools.product(range(0, rows, width), range(0, columns, width)):
        down, across = min(width, rows - top), min(width, columns - left)
        a, b = source + (stride * top + left), target + (target_stride * left + top)
        if across == 1:
            copy_values(a, stride, b, 1, down)
        elif down == 1:
            copy_values(a, 1, b, target_stride, across)
        else:
            square = [
                load(a, stride * i) if across == width else load_part(a, stride * i, across)
                for i in range(down)
            ]
            for j, line in enumerate(transposed(square + square[:1] * (width - down))[:across]):
                if down == width:
                    store(b, target_stride * j, line)
                else:
                    store_part(b, target_stride * j, line, down)


@unrolled
def smaller(a: Any, b: Any) -> Any:
    """The smaller of two integers."""
    return a.holding(
        a.builder.select(a.builder.icmp_signed("<", a.value, b.value), a.value, b.value)
    )


@unrolled
def kept(vector: Any, flags: Any, offset: Any) -> Any:
    """Zero the lanes whose byte, from flags[offset] on, is zero."""
    builder, shape = vector.builder, ir.VectorType(ir.IntType(8), vector.lanes)
    chosen = builder.load(builder.bitcast((flags + offset).value, shape.as_pointer()), align=1)
    mask = builder.icmp_unsigned("!=", chosen, shape(None))
    return vector.holding(builder.select(mask, vector.value, _shape(vector)(None)))


@unrolled
def where_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where the vector a < b, `otherwise` in the rest (and for NaN)."""
    less = a.builder.fcmp_ordered("<", a.value, a.like(b).value)
    return a.holding(a.builder.select(less, a.like(then).value, a.like(otherwise).value))


@unrolled
def at_least(vector: Any, low: Any) -> Any:
    """The maximum, lane by lane. A NaN in `vector` stays."""
    return where_less(vector, low, low, vector)


@unrolled
def at_most(vector: Any, high: Any) -> Any:
    """The minimum, lane by lane. A NaN in `vector` stays."""
    return where_less(vector.like(high), vector, high, vector)


@unrolled
def sqrt(vector: Any) -> Any:
    return vector.holding(vector.intrinsic("sqrt.{}", _shape(vector), vector.value))


@unrolled
def exp(vector: Any) -> Any:
    """e to the power of each lane, to 3e-7. Lanes are first held within -87 and 88."""
    x, builder = at_most(at_least(vector, -87.0), 88.0), vector.builder
    # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
    rounded = x * math.log2(math.e) + (1.5 * 2**23 + 127)
    power = rounded - (1.5 * 2**23 + 127)
    coarse = 355 / 512  # log 2 to nine bits, so that its multiples are exact
    rest = (x - power * coarse) - power * (math.log(2) - coarse)
    series = x.like(1 / math.factorial(6))
    for degree in range(5, -1, -1):
        series = series * rest + 1 / math.factorial(degree)
    whole = ir.VectorType(INT32, x.lanes)
    bits = builder.shl(builder.bitcast(rounded.value, whole), whole([23] * x.lanes))
    return series * x.holding(builder.bitcast(bits, _shape(x)))


@unrolled
def total(vector: Any) -> Any:
    """The sum of the lanes, added pairwise, as a float32."""
    while vector.lanes > 1:
        low, high = range(vector.lanes // 2), range(vector.lanes // 2, vector.lanes)
        vector = vector.shuffled(vector, low) + vector.shuffled(vector, high)
    return vector.holding(vector.builder.extract_element(vector.value, INT32(0)), types.float32)


def transposed(rows: Sequence[Symbol]) -> list[Symbol]:
    """Transpose a square of vectors in registers. For `@unrolled` functions only."""
    rows, width = list(rows), len(rows)
    quads = range(0, width, 4)
    for first in quads:  # each 4 x 4 block first: shuffles within 128 bits are the cheap ones
        a, b, c, d = rows[first : first + 4]
        zips = [
            [q + k for q in quads for k in (j, width + j, j + 1, width + j + 1)] for j in (0, 2)
        ]
        pairs = [
            [q + k for q in quads for k in (j, j + 1, width + j, width + j + 1)] for j in (0, 2)
        ]
        zipped = [(a.shuffled(b, picks), c.shuffled(d, picks)) for picks in zips]
        rows[first : first + 4] = [ab.shuffled(cd, picks) for ab, cd in zipped for picks in pairs]
    for step in (size for size in (4, 8) if size < width):  # then swap blocks across the diagonal
        low = [width + k - step if k & step else k for k in range(width)]
        high = [width + k if k & step else k + step for k in range(width)]
        for i in (i for i in range(width) if not i & step):
            a, b = rows[i], rows[i + step]
            rows[i], rows[i + step] = a.shuffled(b, low), a.shuffled(b, high)
    return rows


def _shape(like: Symbol) -> Any:
    return ir.VectorType(FLOAT, like.lanes)


def _address(pointer: Symbol, offset: Any) -> Any:
    if pointer.kind.dtype != types.float32:
        raise TypeError(f"Vectors hold float32, not {pointer.kind.dtype}.")
    return pointer.builder.bitcast((pointer + offset).value, _shape(pointer).as_pointer())


def _first_lanes(like: Symbol, count: Any) -> Any:
    numbers = _shape(like)([float(lane) for lane in range(like.lanes)])
    return like.builder.fcmp_ordered("<", numbers, like.like(count).value)

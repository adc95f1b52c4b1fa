"""Vector access to long arrays of float32, bfloat16 or float16, for `@unrolled` functions.

Numba has no 16-bit floats, so bfloat16 arrives as int16 and float16 as uint16 (see `as_stored`).
Vectors always hold float32.
"""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from torch import Tensor

from eachgrad.kernels.cpu import vectors
from eachgrad.kernels.cpu.emitting import FLOAT, INT32, PointerType, Symbol, VectorType, unrolled

_STORED = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_INT16 = ir.IntType(16)
_LINE, _AHEAD = 64, 4096  # bytes


def as_stored(tensor: Tensor) -> Tensor:
    """The view of a tensor that a kernel takes."""
    return tensor.view(_STORED[tensor.dtype]) if tensor.dtype in _STORED else tensor


@cache
def is_readable(dtype: torch.dtype) -> bool:
    """Whether kernels can use this dtype as it is. float16 needs the processor's own conversion."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return dtype != torch.float16 or "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def with_lanes(pointer: Symbol, lanes: int) -> Symbol:
    """The same address, for vectors of another width. Wide ones take several registers."""
    return pointer.holding(pointer.value, PointerType(pointer.kind.dtype, lanes))


@unrolled
def as_doubles(pointer: Any) -> Any:
    """The same address, for single float64 values."""
    value = pointer.builder.bitcast(pointer.value, ir.DoubleType().as_pointer())
    return pointer.holding(value, PointerType(types.float64, pointer.lanes))


def read(pointer: Symbol, count: Symbol | None) -> Symbol:
    """Load a vector, or only its first `count` lanes and zeros."""
    if pointer.kind.dtype == types.float32:
        whole = count is None
        loaded: Symbol = vectors.load(pointer, 0) if whole else vectors.load_part(pointer, 0, count)
        return loaded
    builder, address = pointer.builder, _address_of_halves(pointer)
    if count is not None:
        address = cgutils.alloca_once(builder, address.type.pointee)
        builder.store(address.type.pointee(None), address)
        cgutils.raw_memcpy(builder, address, pointer.value, count.value, 2)
    bits, floats = builder.load(address, align=2), ir.VectorType(FLOAT, pointer.lanes)
    if pointer.kind.dtype == types.uint16:
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), pointer.lanes))
        value = builder.fpext(halves, floats)
    else:
        shift = _words(16, pointer.lanes)
        value = builder.bitcast(builder.shl(builder.zext(bits, shift.type), shift), floats)
    return pointer.holding(value, VectorType(pointer.lanes))


def write(pointer: Symbol, vector: Symbol, count: Symbol | None) -> None:
    """Store a vector, or only its first `count` lanes, rounding to nearest with ties to even."""
    if pointer.kind.dtype == types.float32:
        if count is None:
            vectors.store(pointer, 0, vector)
        else:
            vectors.store_part(pointer, 0, vector, count)
        return
    builder, address = pointer.builder, _address_of_halves(pointer)
    if pointer.kind.dtype == types.uint16:
        halves = builder.fptrunc(vector.value, ir.VectorType(ir.HalfType(), pointer.lanes))
        bits = builder.bitcast(halves, address.type.pointee)
    else:
        bits = builder.trunc(_rounded_upper_halves(vector), address.type.pointee)
    if count is None:
        builder.store(bits, address, align=2)
    else:
        staged = cgutils.alloca_once(builder, bits.type)
        builder.store(bits, staged)
        cgutils.raw_memcpy(builder, pointer.value, staged, count.value, 2)


def prefetch(pointer: Symbol) -> None:
    """Ask for the vector a page further on: the processor's own prefetcher stops at each page."""
    size = pointer.kind.dtype.bitwidth // 8
    for offset in range(_AHEAD, _AHEAD + pointer.lanes * size, _LINE):
        address = pointer.builder.bitcast((pointer + offset // size).value, cgutils.voidptr_t)
        to_read, into_all_caches, as_data = INT32(0), INT32(3), INT32(1)
        pointer.intrinsic("prefetch.p0", ir.VoidType(), address, to_read, into_all_caches, as_data)


def _rounded_upper_halves(vector: Symbol) -> Any:
    builder, lanes = vector.builder, vector.lanes
    bits = builder.bitcast(vector.value, ir.VectorType(INT32, lanes))
    odd = builder.and_(builder.lshr(bits, _words(16, lanes)), _words(1, lanes))
    rounded = builder.add(builder.add(bits, _words(0x7FFF, lanes)), odd)
    is_nan = builder.fcmp_unordered("uno", vector.value, vector.value)
    chosen = builder.select(is_nan, _words(0x7FC00000, lanes), rounded)
    return builder.lshr(chosen, _words(16, lanes))


def _words(number: int, lanes: int) -> Any:
    return ir.VectorType(INT32, lanes)([number] * lanes)


def _address_of_halves(pointer: Symbol) -> Any:
    return pointer.builder.bitcast(pointer.value, ir.VectorType(_INT16, pointer.lanes).as_pointer())

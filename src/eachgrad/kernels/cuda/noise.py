"""Noise and masks for any number of tensors in one launch, made where they are used.

The cipher is ChaCha20 (RFC 8439) with a nonce of zero, so a key must serve one launch alone.
`stock.chacha` says which of its words go to which value, and `stock.noise` what becomes of them.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import Table, find_row, launch, pointer, uploaded
from eachgrad.kernels.cuda.proof import ArgumentOutline, Proven
from eachgrad.kernels.stock import chacha as stock
from eachgrad.kernels.stock.noise import rounder_for

_VALUES, _SIZE, _KEEP, _WIDTH = map(tl.constexpr, range(1, 5))  # A table's columns after the first.
_BLOCKS = tl.constexpr(stock.RUN_BLOCKS)
_CONSTANT = b"expand 32-byte k"


@triton.jit
def _half_step(a: tl.tensor, b: tl.tensor, d: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    a += b
    d ^= a
    return a, (d << BITS) | (d >> (32 - BITS))


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    a, d = _half_step(a, b, d, 16)
    c, b = _half_step(c, d, b, 12)
    a, d = _half_step(a, b, d, 8)
    c, b = _half_step(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _row(state: tl.tensor, zeros: tl.tensor) -> tl.tuple:
    a, b = tl.load(state).to(tl.uint32) + zeros, tl.load(state + 1).to(tl.uint32) + zeros
    return a, b, tl.load(state + 2).to(tl.uint32) + zeros, tl.load(state + 3).to(tl.uint32) + zeros


@triton.jit
def _interleaved(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """[..., 2, 2], which lists a, b, c and d in that order."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def cipher_words(state: tl.tensor, counter: tl.tensor) -> tl.tuple:
    """Word 4i + j of each block, as result j at [block, i]. `state` is the constant and the key."""
    zeros = tl.zeros(counter.shape, tl.uint32)
    s0, s1, s2, s3 = _row(state, zeros)
    s4, s5, s6, s7 = _row(state + 4, zeros)
    s8, s9, s10, s11 = _row(state + 8, zeros)
    s12, s13 = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, s12, s13, zeros, zeros
    for _ in range(10):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    return (
        _interleaved(x0 + s0, x4 + s4, x8 + s8, x12 + s12),
        _interleaved(x1 + s1, x5 + s5, x9 + s9, x13 + s13),
        _interleaved(x2 + s2, x6 + s6, x10 + s10, x14),
        _interleaved(x3 + s3, x7 + s7, x11 + s11, x15),
    )


@triton.jit
def _my_words(state: tl.tensor) -> tl.tuple:
    return cipher_words(state, tl.program_id(0).to(tl.int64) * _BLOCKS + tl.arange(0, _BLOCKS))


@triton.jit
def box_muller(high: tl.tensor, low: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Two standard normal values along a new last dimension, as `stock.noise.gaussian` has them."""
    is_upper = (high & 0x40000000) != 0  # There, the uniform is held as its distance from 1.
    high = tl.where(is_upper, high ^ 0x7FFFFFFF, high) & 0x7FFFFFFF
    low = tl.where(is_upper, low ^ 0x7FFFFFFF, low) & 0x7FFFFFFF
    distance = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-31) * 2.0**-31
    # log(1 − d) is −2 atanh(d / (2 − d)), whose series is short for d up to a half.
    ratio = distance / (2 - distance)
    series = tl.zeros_like(ratio)
    for power in tl.static_range(15, 0, -2):
        series = series * ratio * ratio + 1 / power
    radius = tl.sqrt(tl.where(is_upper, 4 * ratio * series, -2 * tl.log(distance)))
    angle = (turn.to(tl.int32, bitcast=True).to(tl.float32) + 0.5) * (math.pi * 2.0**-31)
    return tl.join(radius * tl.cos(angle), radius * tl.sin(angle))


@triton.jit(do_not_specialize=["rows"])
def _add_noise(
    table: tl.tensor,
    rows: tl.tensor,
    state: tl.tensor,
    deviation: tl.tensor,
    rounder: tl.tensor,
    scale: tl.tensor,
) -> None:
    row, run = find_row(table, rows, tl.program_id(0), _WIDTH)
    high, low, turn, _ = _my_words(state)
    noise = tl.reshape(box_muller(high, low, turn), (8 * _BLOCKS,))
    at = run * (8 * _BLOCKS) + tl.arange(0, 8 * _BLOCKS)
    values, exist = pointer(row + _VALUES, tl.float32, False) + at, at < tl.load(row + _SIZE)
    noisy = tl.load(values, exist, 0.0) + deviation * noise
    shift = tl.where(noisy < 0, -rounder, rounder)
    released = (noisy + shift - shift) * scale
    if tl.load(row + _KEEP) != 0:
        keep = tl.load(pointer(row + _KEEP, tl.uint8, False) + at, exist, 0)
        released = tl.where(keep != 0, released, 0.0)
    tl.store(values, released, exist)


@triton.jit(do_not_specialize=["rows"])
def _draw_masks(table: tl.tensor, rows: tl.tensor, state: tl.tensor) -> None:
    """The word after the key is the least that keeps a coordinate."""
    row, run = find_row(table, rows, tl.program_id(0), _WIDTH)
    a, b, c, d = _my_words(state)
    words = tl.reshape(_interleaved(a, b, c, d), (16 * _BLOCKS,))
    at = run * (16 * _BLOCKS) + tl.arange(0, 16 * _BLOCKS)
    keep = (words >= tl.load(state + 12).to(tl.uint32)).to(tl.uint8)
    tl.store(pointer(row + _VALUES, tl.uint8, False) + at, keep, at < tl.load(row + _SIZE))


def cipher_state(key: bytes, device: torch.device, *more: int) -> Tensor:
    """The key lives in a tensor, so that it never becomes part of compiled code."""
    text = _CONSTANT + key
    words = [int.from_bytes(text[start : start + 4], "little") for start in range(0, 48, 4)]
    return uploaded([*words, *more], device)


def _table(
    tensors: Sequence[Tensor], keeps: Sequence[Tensor | None], per_block: int
) -> tuple[Table, int]:
    sizes = [tensor.numel() for tensor in tensors]
    runs = (math.ceil(size / (per_block * stock.RUN_BLOCKS)) for size in sizes)
    *firsts, programs = accumulate(runs, initial=0)
    return Table(list(zip(firsts, tensors, sizes, keeps, strict=True))), programs


def _noised(
    totals: Sequence[Tensor],
    keeps: Sequence[Tensor | None],
    key: bytes,
    deviation: float,
    scale: float,
) -> Sequence[Tensor]:
    (table, programs), device = _table(totals, keeps, 8), totals[0].device
    numbers = float(deviation), rounder_for(deviation, torch.float32), float(scale)
    launch(_add_noise, programs, device, table, len(totals), cipher_state(key, device), *numbers)
    return totals


def _filled(masks: Sequence[Tensor], key: bytes, least: int) -> Sequence[Tensor]:
    (table, programs), device = _table(masks, [None] * len(masks), 16), masks[0].device
    launch(_draw_masks, programs, device, table, len(masks), cipher_state(key, device, least))
    return masks


_SIZES, _KEY = (5000, 3), bytes(range(32))
_TOTALS, _MASKS = (
    tuple(ArgumentOutline.packed((size,), dtype) for size in _SIZES)
    for dtype in (torch.float32, torch.bool)
)
_NOISE_EXAMPLE = _TOTALS, (_MASKS[0], None), _KEY, 3.0, 0.25

# Every rank must round its noise alike, so no timing has a say.
add_noise = Proven("noise", _noised, stock.add_noise, lambda *_: _NOISE_EXAMPLE, timed=False)
fill_masks = Proven("masks", _filled, stock.fill_masks, lambda *_: (_MASKS, _KEY, 1 << 31), False)

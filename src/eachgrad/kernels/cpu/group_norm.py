"""GroupNorm with a fused activation, forwards and backwards, on the CPU.

x is [samples, channels, *size]: not empty, contiguous or channels-last, and float32, bfloat16 or
float16. Each sample has its own weight and bias, float32 [samples, channels], and so gets its own
gradients for them. Either direction reads x twice, a tile at a time, so that the second reading
finds it in cache. The order of every sum is the same for any batch and any number of threads.
The twin is `stock.group_norm`.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eachgrad.kernels.cpu import pages
from eachgrad.kernels.cpu.compiling import Kernel, helper, share
from eachgrad.kernels.cpu.group_norm_sweeps import (
    ACTIVATIONS,
    GRAD_SUMS,
    INPUT_GRAD,
    MOMENTS,
    NORMALISE,
    PIVOT,
    SCALE,
    SHIFT,
    SLOPE,
    TABLE_ROWS,
    Tile,
    sweep,
)
from eachgrad.kernels.cpu.streams import as_doubles, as_stored, is_readable
from eachgrad.kernels.cpu.threads import parts_for, scratch
from eachgrad.kernels.cpu.vectors import shifted

_CACHE_LINE = 16  # float32 values; also the widest vector
_ROOM_ROWS = TABLE_ROWS + 4  # a part's scratch: its table, then two rows of float64 sums
_WORTH_A_THREAD = 1 << 14  # values
_PARTS_PER_THREAD = 8  # so that a thread that starts late holds nobody up
# E[x²] − E[x]² is trusted while the squared mean is within this many variances.
_TRUSTED_RATIO = 4.0


class _Work(NamedTuple):
    """Tiles are numbered by sample, then by channel. Each holds whole groups."""

    tiles: int
    tiles_per_sample: int
    groups_per_tile: int
    group_size: int  # in channels
    activation: int
    backward: int


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activation: str | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and each group's mean and 1 / deviation: float64 [samples, groups, 2]."""
    if not is_readable(x.dtype):
        out, statistics = forward(x.float(), weight, bias, groups, eps, activation)
        return out.to(x.dtype), statistics
    out = pages.advised(torch.empty_like(x))
    statistics = x.new_empty(x.shape[0], groups, 2, dtype=torch.float64)
    _run(
        False, groups, activation, (x, x, out), (weight, bias), statistics, weight, bias, float(eps)
    )
    return out, statistics


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, weight and bias. `grad` may have any strides."""
    if not is_readable(x.dtype):
        wide, *rest = backward(grad.float(), x.float(), weight, bias, statistics, activation)
        return wide.to(x.dtype), rest[0], rest[1]
    x_grad = pages.advised(torch.empty_like(x))
    if grad.stride() != x.stride():
        grad = x_grad.copy_(grad)
    given = (x, grad, x_grad), (weight, bias), statistics.contiguous()
    grads = weight.new_empty(weight.shape), bias.new_empty(bias.shape)
    _run(True, statistics.shape[1], activation, *given, *grads, 0.0)
    return x_grad, *grads


def _run(
    is_backward: bool,
    groups: int,
    activation: str | None,
    data: tuple[Tensor, Tensor, Tensor],
    affine: tuple[Tensor, Tensor],
    *rest: Any,
) -> None:
    x = data[0]
    threads = parts_for(x.numel() // _WORTH_A_THREAD)
    parts, work, tile = _plan(x.shape, x.is_contiguous(), groups, activation, is_backward, threads)
    weight, bias = (rows if rows.stride(1) == 1 else rows.contiguous() for rows in affine)
    room = scratch(parts * _ROOM_ROWS * tile.columns)
    strides = weight.stride(0), bias.stride(0)
    _group_norm(parts, work, tile, room, *map(as_stored, data), weight, bias, strides, *rest)


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    is_contiguous: bool,
    groups: int,
    activation: str | None,
    is_backward: bool,
    threads: int,
) -> tuple[int, _Work, Tile]:
    """Return the number of parts, and the tiles that they share out."""
    samples, channels = shape[:2]
    positions, group_size = math.prod(shape[2:]), channels // groups
    if positions > 1 and is_contiguous:
        stride, cuts = 0, groups
    else:
        stride, cuts = channels, _cuts_per_sample(samples, groups, group_size, threads)
    width = channels // cuts
    tile = Tile(width, positions, stride, -(-width // _CACHE_LINE) * _CACHE_LINE)
    mode = ACTIVATIONS.index(activation), int(is_backward)
    work = _Work(samples * cuts, cuts, groups // cuts, group_size, *mode)
    return min(threads * _PARTS_PER_THREAD, work.tiles) if threads > 1 else 1, work, tile


def _cuts_per_sample(samples: int, groups: int, group_size: int, threads: int) -> int:
    """Cut channels-last samples only to keep threads busy, and never finer than a cache line."""
    if samples % threads == 0:
        return 1
    choices = [
        cuts
        for cuts in range(1, min(groups, threads) + 1)
        if groups % cuts == 0 and (cuts == 1 or groups // cuts * group_size >= _CACHE_LINE)
    ]
    return min(choices, key=lambda cuts: math.ceil(samples * cuts / threads) / cuts)


@helper
def _tile_start(index: int, work: _Work, tile: Tile) -> int:
    if tile.stride == 0:
        return index * tile.channels * tile.positions
    sample, cut = index // work.tiles_per_sample, index % work.tiles_per_sample
    return sample * tile.positions * tile.stride + cut * tile.channels


@helper
def _gather_statistics(
    statistics: Any, table: Any, sums: Any, work: _Work, tile: Tile, eps: float
) -> bool:
    """Turn moments about the pivots into statistics. Return whether they can be trusted.

    Where they cannot, move the pivot to the mean, about which a second sweep will not cancel.
    """
    trusted, count = True, work.group_size * tile.positions
    for group in range(work.groups_per_tile):
        first, total, squares = group * work.group_size, 0.0, 0.0
        for channel in range(first, first + work.group_size):
            total += sums[channel]
            squares += sums[tile.columns + channel]
        offset = total / count
        variance = squares / count - offset * offset
        mean = table[PIVOT * tile.columns + first] + offset
        statistics[2 * group] = mean
        statistics[2 * group + 1] = 1.0 / math.sqrt((0.0 if variance < 0.0 else variance) + eps)
        if not offset * offset <= _TRUSTED_RATIO * variance < math.inf:
            trusted = False
            for channel in range(first, first + work.group_size):
                table[PIVOT * tile.columns + channel] = mean
    return trusted


@helper
def _fill_table(
    table: Any, statistics: Any, weight: Any, bias: Any, work: _Work, tile: Tile
) -> None:
    """Make (x − pivot) × scale + shift the activation's input. Shift holds the pivot's rounding."""
    for group in range(work.groups_per_tile):
        mean, inverse = statistics[2 * group], statistics[2 * group + 1]
        pivot = np.float32(mean)
        for channel in range(group * work.group_size, (group + 1) * work.group_size):
            scale = inverse * weight[channel]
            table[PIVOT * tile.columns + channel] = pivot
            table[SCALE * tile.columns + channel] = scale
            table[SHIFT * tile.columns + channel] = bias[channel] - (mean - pivot) * scale


@helper
def _gather_grads(
    weight_grad: Any,
    bias_grad: Any,
    table: Any,
    sums: Any,
    statistics: Any,
    weight: Any,
    work: _Work,
    tile: Tile,
) -> None:
    """Write the parameters' gradients, and the table's slope and shift for x's.

    With u the normalised x and h = weight × grad, that is (h − E[h] − u E[h u]) / deviation.
    """
    count = work.group_size * tile.positions
    for group in range(work.groups_per_tile):
        first, inverse = group * work.group_size, statistics[2 * group + 1]
        offset = statistics[2 * group] - table[PIVOT * tile.columns + first]
        along_one, along_u = 0.0, 0.0
        for channel in range(first, first + work.group_size):
            product = (sums[tile.columns + channel] - offset * sums[channel]) * inverse
            weight_grad[channel], bias_grad[channel] = product, sums[channel]
            along_one += weight[channel] * sums[channel]
            along_u += weight[channel] * product
        slope = -inverse * inverse * along_u / count
        shift = -inverse * along_one / count - slope * offset
        for channel in range(first, first + work.group_size):
            table[SLOPE * tile.columns + channel] = slope
            table[SHIFT * tile.columns + channel] = shift


@Kernel
def _group_norm(
    part: int,
    parts: int,
    work: _Work,
    tile: Tile,
    room: Any,
    x: Any,
    grad: Any,
    out: Any,
    weights: Any,
    biases: Any,
    row_strides: tuple[int, int],
    all_statistics: Any,
    weight_grads: Any,
    bias_grads: Any,
    eps: float,
) -> None:
    """Both directions are one kernel, so that the sweeps are compiled once."""
    table = shifted(room, part * _ROOM_ROWS * tile.columns)
    sums = as_doubles(shifted(table, TABLE_ROWS * tile.columns))
    for column in range(TABLE_ROWS * tile.columns):
        table[column] = 0.0
    # A planar tile is one group, whose moments need no break between channels.
    one: Any = np.int64(1)  # a literal would give the tuple another type
    merged = Tile(one, tile.channels * tile.positions, tile.stride, tile.columns)
    begin, end = share(work.tiles, part, parts)
    for index in range(begin, end):
        start, first = _tile_start(index, work, tile), index * tile.channels
        source, given, target = shifted(x, start), shifted(grad, start), shifted(out, start)
        statistics = shifted(all_statistics, 2 * index * work.groups_per_tile)
        sample, cut = index // work.tiles_per_sample, index % work.tiles_per_sample
        weight = shifted(weights, sample * row_strides[0] + cut * tile.channels)
        bias = shifted(biases, sample * row_strides[1] + cut * tile.channels)
        if not work.backward:
            for channel in range(tile.channels):
                table[PIVOT * tile.columns + channel] = 0.0
            for _ in range(2):
                shape = tile if tile.stride else merged
                sweep(np.int64(MOMENTS), source, given, target, table, sums, shape)
                if _gather_statistics(statistics, table, sums, work, tile, eps):
                    break
        _fill_table(table, statistics, weight, bias, work, tile)
        step = (GRAD_SUMS if work.backward else NORMALISE) + work.activation
        sweep(step, source, given, target, table, sums, tile)
        if work.backward:
            weight_grad, bias_grad = shifted(weight_grads, first), shifted(bias_grads, first)
            _gather_grads(weight_grad, bias_grad, table, sums, statistics, weight, work, tile)
            inner = target if work.activation else given
            sweep(np.int64(INPUT_GRAD), source, inner, target, table, sums, tile)

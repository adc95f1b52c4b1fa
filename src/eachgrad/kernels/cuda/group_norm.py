"""GroupNorm with a fused activation, forwards and backwards, with `cpu.group_norm`'s arguments.

Each direction takes three launches: sums for each channel and run, one small program for each
group, and the result. Moments are Welford's, of x less its group's first value, so a large mean
costs no digits.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import block, launch
from eachgrad.kernels.cuda.planes import (
    Walk,
    addresses,
    my_part,
    read,
    run_end,
    tile_at,
    write_pair,
)
from eachgrad.kernels.cuda.proof import ArgumentOutline, Proven
from eachgrad.kernels.stock import group_norm as stock


@triton.jit
def _moments(
    x: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    GROUP: tl.constexpr,
    extent: tl.tuple,
    T: tl.constexpr,
) -> None:
    """For each channel of a run: the mean less the pivot, and the sum of squares about the mean."""
    sample, row, channels, start = my_part(extent, T)
    leaders = sample * strides[0] + (channels // GROUP * GROUP).to(tl.int64) * strides[1]
    pivot = tl.load(x + leaders, channels < T.all_channels, 0.0).to(tl.float32)[:, None]
    means = tl.full((T.channels, T.positions), 0.0, tl.float32)
    squares, end = means, run_end(start, extent)
    for first in range(start, end, T.positions):
        positions, exist = tile_at(first, channels, extent, T)
        values = read(x, strides, sample, channels, positions, exist) - pivot
        step = tl.where(exist, values - means, 0.0)
        means += step * (1.0 / ((first - start) // T.positions + 1))
        squares += step * tl.where(exist, values - means, 0.0)
    counts = tl.cdiv(end - start - tl.arange(0, T.positions), T.positions).to(tl.float32)[None, :]
    mean = tl.sum(counts * means, 1) / (end - start)
    apart = means - mean[:, None]
    write_pair(out, row, channels, mean, tl.sum(squares + counts * apart * apart, 1), T)


@triton.jit
def _partial_sums(
    parts: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """From `write_pair`: some runs [B[0], 1] of this program's group, and their pairs of sums."""
    sample, group = tl.program_id(0) // (CHANNELS // GROUP), tl.program_id(0) % (CHANNELS // GROUP)
    run, within = (first + tl.arange(0, B[0]))[:, None], tl.arange(0, B[1])[None, :]
    exist = (run < runs) & (within < GROUP)
    parts += (sample.to(tl.int64) * runs + run) * 2 * CHANNELS + group * GROUP + within
    return run, exist, tl.load(parts, exist, 0.0), tl.load(parts + CHANNELS, exist, 0.0)


@triton.jit
def _statistics(
    x: tl.tensor,
    strides: tl.tuple,
    parts: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    extent: tl.tuple,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    B: tl.constexpr,
) -> None:
    runs, total = tl.cdiv(extent[0], extent[1]), 1.0 * extent[0] * GROUP
    sums = tl.full((B[0], B[1]), 0.0, tl.float32)
    spread = sums
    for first in range(0, runs, B[0]):
        run, exist, means, squares = _partial_sums(parts, first, runs, CHANNELS, GROUP, B)
        sums += tl.minimum(extent[1], extent[0] - run * extent[1]) * means
    mean = tl.sum(sums) / total
    for first in range(0, runs, B[0]):
        run, exist, means, squares = _partial_sums(parts, first, runs, CHANNELS, GROUP, B)
        counts = tl.minimum(extent[1], extent[0] - run * extent[1])
        spread += tl.where(exist, squares + counts * (means - mean) * (means - mean), 0.0)
    leader = tl.program_id(0).to(tl.int64) * GROUP
    pivot = tl.load(x + leader // CHANNELS * strides[0] + leader % CHANNELS * strides[1])
    variance = (tl.sum(spread) / total).to(tl.float64)
    tl.store(out + 2 * tl.program_id(0), pivot.to(tl.float32).to(tl.float64) + mean.to(tl.float64))
    tl.store(out + 2 * tl.program_id(0) + 1, 1 / tl.sqrt(variance + eps))


@triton.jit
def _of_groups(
    values: tl.tensor, sample: tl.tensor, channels: tl.tensor, GROUP: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """Each channel's pair of `values`, which are [samples, groups, 2], as two columns."""
    values += (2 * (sample * (T.all_channels // GROUP) + channels // GROUP))[:, None]
    exist = (channels < T.all_channels)[:, None]
    return tl.load(values, exist, 0.0), tl.load(values + 1, exist, 0.0)


@triton.jit
def _layer(
    affine: tl.tuple,
    statistics: tl.tensor,
    sample: tl.tensor,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Columns: the mean as two float32 terms, 1 / deviation, the weight and the bias."""
    mean, inverse = _of_groups(statistics, sample, channels, GROUP, T)
    high, exist = mean.to(tl.float32), (channels < T.all_channels)[:, None]
    weight = tl.load(affine[0] + sample * affine[1] + channels[:, None] * affine[2], exist, 0.0)
    bias = tl.load(affine[3] + sample * affine[4] + channels[:, None] * affine[5], exist, 0.0)
    return high, (mean - high.to(tl.float64)).to(tl.float32), inverse.to(tl.float32), weight, bias


@triton.jit
def _through_activation(grads: tl.tensor, z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        grads = tl.where(z <= 0, 0.0, grads)
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(z)
        grads *= gate * (1 + z * (1 - gate))
    return grads


@triton.jit
def _normalise(
    x: tl.tensor,
    strides: tl.tuple,
    affine: tl.tuple,
    statistics: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    extent: tl.tuple,
    T: tl.constexpr,
) -> None:
    sample, _, channels, start = my_part(extent, T)
    high, low, inverse, weight, bias = _layer(affine, statistics, sample, channels, GROUP, T)
    for first in range(start, run_end(start, extent), T.positions):
        positions, exist = tile_at(first, channels, extent, T)
        unit = (read(x, strides, sample, channels, positions, exist) - high - low) * inverse
        z = unit * weight + bias
        if ACTIVATION == "relu":
            z = tl.where(z < 0, 0.0, z)  # Unlike `maximum`, this keeps a NaN.
        elif ACTIVATION == "silu":
            z *= tl.sigmoid(z)
        tl.store(addresses(out, strides, sample, channels, positions), z, exist)


@triton.jit
def _sweep_back(
    x: tl.tensor,
    strides: tl.tuple,
    g: tl.tensor,
    affine: tl.tuple,
    statistics: tl.tensor,
    averages: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    extent: tl.tuple,
    T: tl.constexpr,
) -> None:
    """Without `averages`, the sums for the weight and the bias. With them, x's gradient."""
    sample, row, channels, start = my_part(extent, T)
    high, low, inverse, weight, bias = _layer(affine, statistics, sample, channels, GROUP, T)
    if averages is not None:
        slope, shift = _of_groups(averages, sample, channels, GROUP, T)
    products = tl.full((T.channels, T.positions), 0.0, tl.float32)
    sums = products
    for first in range(start, run_end(start, extent), T.positions):
        positions, exist = tile_at(first, channels, extent, T)
        unit = (read(x, strides, sample, channels, positions, exist) - high - low) * inverse
        unit = tl.where(exist, unit, 0.0)
        grads = read(g, strides, sample, channels, positions, exist)
        grads = _through_activation(grads, unit * weight + bias, ACTIVATION)
        if averages is None:
            products += grads * unit
            sums += grads
        else:
            result = (grads * weight - unit * slope - shift) * inverse
            tl.store(addresses(out, strides, sample, channels, positions), result, exist)
    if averages is None:
        write_pair(out, row, channels, tl.sum(products, 1), tl.sum(sums, 1), T)


@triton.jit
def _averages(
    parts: tl.tensor,
    affine: tl.tuple,
    grads: tl.tensor,
    out: tl.tensor,
    extent: tl.tuple,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """`grads` is [samples, 2, channels]. `out` gets their means over a group, times the weight."""
    runs, total = tl.cdiv(extent[0], extent[1]), 1.0 * extent[0] * GROUP
    products = tl.full((B[0], B[1]), 0.0, tl.float32)
    sums = products
    for first in range(0, runs, B[0]):
        _, _, more_products, more_sums = _partial_sums(parts, first, runs, CHANNELS, GROUP, B)
        products, sums = products + more_products, sums + more_sums
    leader, exist = tl.program_id(0).to(tl.int64) * GROUP, tl.arange(0, B[1]) < GROUP
    sample, channels = leader // CHANNELS, leader % CHANNELS + tl.arange(0, B[1])
    weight = tl.load(affine[0] + sample * affine[1] + channels * affine[2], exist, 0.0)
    weight_grads, bias_grads = tl.sum(products, 0), tl.sum(sums, 0)
    tl.store(grads + sample * 2 * CHANNELS + channels, weight_grads, exist)
    tl.store(grads + (sample * 2 + 1) * CHANNELS + channels, bias_grads, exist)
    tl.store(out + 2 * tl.program_id(0), tl.sum(weight_grads * weight) / total)
    tl.store(out + 2 * tl.program_id(0) + 1, tl.sum(bias_grads * weight) / total)


class _Groups:
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> None:
        samples, channels = x.shape[:2]
        if not (x.is_contiguous() or x.movedim(1, -1).is_contiguous()):
            raise ValueError("The results are stored with x's strides, so it must have no gaps.")
        planes = x.view(samples, channels, -1)
        self.walk, self.size = Walk(planes), channels // groups
        self.x = planes, planes.stride()
        self.affine = weight, *weight.stride(), bias, *bias.stride()
        self.parts = x.new_empty(samples, self.walk.runs, 2, channels, dtype=torch.float32)
        self._programs, self._channels = samples * groups, channels

    def run(self, kernel: object, *arguments: object) -> None:
        """One program for each group, which reads its partial sums in blocks of runs."""
        width = block(self.size, 1 << 30, least=1)
        sizes = self.walk.extent, self._channels, self.size, (max(1, 256 // width), width)
        launch(kernel, self._programs, self.parts.device, *arguments, *sizes)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activation: str | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and each group's mean and 1 / deviation: float64 [samples, groups, 2]."""
    work, out = _Groups(x, weight, bias, groups), torch.empty_like(x)
    statistics = x.new_empty(len(x), groups, 2, dtype=torch.float64)
    work.walk.run(_moments, *work.x, work.parts, work.size)
    work.run(_statistics, *work.x, work.parts, statistics, float(eps))
    work.walk.run(_normalise, *work.x, work.affine, statistics, out, work.size, activation)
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
    work, x_grad = _Groups(x, weight, bias, statistics.shape[1]), torch.empty_like(x)
    g = stock.packed(grad, stock.is_channels_last(x)).view(*x.shape[:2], -1)
    grads, averages = (
        work.parts.new_empty(len(x), 2, x.shape[1]),
        work.parts.new_empty(statistics.shape),
    )
    given = *work.x, g, work.affine, statistics.contiguous()
    work.walk.run(_sweep_back, *given, None, work.parts, work.size, activation)
    work.run(_averages, work.parts, work.affine, grads, averages)
    work.walk.run(_sweep_back, *given, averages, x_grad, work.size, activation)
    return x_grad, grads[:, 0], grads[:, 1]


def _both_ways(
    x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    rows = weight.expand(x.shape[:2]), bias.expand(x.shape[:2])
    out, statistics = forward(x, *rows, *settings)
    x_grad, weight_grads, bias_grads = backward(grad, x, *rows, statistics, settings[-1])
    return out, x_grad, weight_grads.sum(0), bias_grads.sum(0)


def _example(x: Tensor, groups: int, activation: str | None) -> tuple[Hashable, ...]:
    """The odd bias keeps values away from ReLU's kink, where rounding would decide a gradient."""
    weight, bias = (
        ArgumentOutline.packed((x.shape[1],), torch.float32, shift) for shift in (0, 0.1234)
    )
    packed = ArgumentOutline.packed(x.shape, x.dtype, channels_last=stock.is_channels_last(x))
    return *[replace(packed, has_samples=True)] * 2, weight, bias, groups, 0.1, activation


# The stock backward pass needs the stock forward pass, so the two directions stand or fall as one.
both_ways = Proven("GroupNorm", _both_ways, stock.both_ways, _example)

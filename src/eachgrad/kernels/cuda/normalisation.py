"""The per-sample gradients of a normalisation's scale and shift, in one pass over x and g."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.planes import Walk, my_part, read, run_end, tile_at, write_pair
from eachgrad.kernels.cuda.proof import Proven
from eachgrad.kernels.stock import normalisation as stock


@triton.jit
def _sums(
    x: tl.tensor,
    x_strides: tl.tuple,
    g: tl.tensor,
    g_strides: tl.tuple,
    mean: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    extent: tl.tuple,
    T: tl.constexpr,
) -> None:
    """The statistics are [samples, groups of GROUP channels], or [samples, positions] for None."""
    sample, row, channels, start = my_part(extent, T)
    if GROUP is not None:
        own = sample * (T.all_channels // GROUP) + (channels // GROUP)[:, None]
        centre = tl.load(mean + own, (channels < T.all_channels)[:, None], 0.0).to(tl.float32)
        factor = tl.load(scale + own, (channels < T.all_channels)[:, None], 0.0).to(tl.float32)
    products = tl.full((T.channels, T.positions), 0.0, tl.float32)
    sums = products
    for first in range(start, run_end(start, extent), T.positions):
        positions, exist = tile_at(first, channels, extent, T)
        if GROUP is None:
            own, is_inside = sample * extent[0] + positions[None, :], positions[None, :] < extent[0]
            centre = tl.load(mean + own, is_inside, 0.0).to(tl.float32)
            factor = tl.load(scale + own, is_inside, 0.0).to(tl.float32)
        grads = read(g, g_strides, sample, channels, positions, exist)
        normalised = (read(x, x_strides, sample, channels, positions, exist) - centre) * factor
        products += tl.where(exist, grads * normalised, 0.0)
        sums += grads
    write_pair(out, row, channels, tl.sum(products, 1), tl.sum(sums, 1), T)


def _run(
    x: Tensor, g: Tensor, mean: Tensor, scale: Tensor, group: int | None
) -> tuple[Tensor, Tensor]:
    walk = Walk(x)
    out = x.new_empty(len(x), walk.runs, 2, x.shape[1], dtype=torch.float32)
    statistics = mean.contiguous(), scale.contiguous()
    walk.run(_sums, x, x.stride(), g, g.stride(), *statistics, out, group)
    sums = out[:, 0] if walk.runs == 1 else out.sum(1)
    return sums[:, 0], sums[:, 1]


def _channel_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    x, g = (tensor.reshape(*tensor.shape[:2], -1) for tensor in (x, g))
    return _run(x, g, mean, scale, x.shape[1] // mean.shape[1])


def _layer_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return _run(x.mT, g.mT, mean, scale, None)


channel_sums = Proven("normalisation sums", _channel_sums, stock.channel_sums)
layer_sums = Proven("normalisation sums", _layer_sums, stock.layer_sums)

"""Launching the kernels for a normalisation's sums."""

from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu.threads import parts_for
from eachgrad.kernels.stock.normalisation import by_channel

_WORTH_COMPILING = 1 << 14  # values


def suits(x: Tensor, *others: Tensor) -> bool:
    return x.numel() >= _WORTH_COMPILING and cpu.suits(x, *others)


def channel_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    from eachgrad.kernels.cpu.normalisation_kernel import normalisation_sums

    samples, channels, groups = *x.shape[:2], mean.shape[1]
    planar = x.is_contiguous() or not x.movedim(1, -1).is_contiguous()
    if planar:
        x, g, mean, scale = (tensor.contiguous() for tensor in (x, g, mean, scale))
    else:
        mean, scale = by_channel(mean, channels), by_channel(scale, channels)
        g = g.movedim(1, -1).contiguous()
    sums = x.new_zeros(2, samples, channels)
    sizes = samples, channels, groups, x.numel() // (samples * channels)
    parts = parts_for(samples * channels if planar else samples)
    normalisation_sums(parts, x, g, mean, scale, sums, sizes, planar)
    return sums[0], sums[1]


def layer_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    from eachgrad.kernels.cpu.normalisation_kernel import layer_normalisation_sums

    sums = x.new_zeros(2, len(x), x.shape[2])
    operands = (tensor.contiguous() for tensor in (x, g, mean, scale))
    layer_normalisation_sums(parts_for(len(x)), *operands, sums, tuple(x.shape))
    return sums[0], sums[1]

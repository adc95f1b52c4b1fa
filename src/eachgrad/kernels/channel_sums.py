"""The per-sample gradients of a normalisation's scale and shift, in one pass over x and g.

x is centred before it is multiplied, which keeps the digits that a large mean would cancel.
"""

from torch import Tensor

from eachgrad.kernels.switch import can_tune, recorded
from eachgrad.kernels.threads import parts_for

_WORTH_COMPILING = 1 << 14  # values


def channel_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ g (x − mean) scale and Σ g over positions, each of shape [samples, channels].

    x and g are [samples, channels, *size]. `mean` and `scale` are [samples, groups of channels].
    """
    samples, channels, groups = *x.shape[:2], mean.shape[1]
    planar = x.is_contiguous()
    if _is_tuned(x, g, mean, scale) and (planar or x.movedim(1, -1).is_contiguous()):
        from eachgrad.kernels.channel_sums_kernel import normalisation_sums

        positions = x.numel() // (samples * channels)
        if planar:
            statistics, g = (mean.contiguous(), scale.contiguous()), g.contiguous()
        else:
            statistics = (_by_channel(mean, channels), _by_channel(scale, channels))
            g = g.movedim(1, -1).contiguous()
        sums, parts = (
            x.new_zeros(2, samples, channels),
            parts_for(samples * channels if planar else samples),
        )
        normalisation_sums(
            parts, x, g, *statistics, sums, (samples, channels, groups, positions), planar
        )
        return sums[0], sums[1]
    mean, scale = _by_channel(mean, channels), _by_channel(scale, channels)
    if x.ndim == 2:
        return (x - mean).mul_(g).mul_(scale), g
    dims = tuple(range(2, x.ndim))
    centred = x - mean[(..., *[None] * len(dims))]
    return centred.mul_(g).sum(dims).mul_(scale), g.sum(dims)


def layer_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The same for x and g of [samples, positions, channels], with one statistic per position."""
    if not _is_tuned(x, g, mean, scale):
        return (x - mean).mul_(scale).mul_(g).sum(1), g.sum(1)
    from eachgrad.kernels.channel_sums_kernel import layer_normalisation_sums

    sums = x.new_zeros(2, len(x), x.shape[2])
    operands = (tensor.contiguous() for tensor in (x, g, mean, scale))
    layer_normalisation_sums(parts_for(len(x)), *operands, sums, tuple(x.shape))
    return sums[0], sums[1]


def _is_tuned(x: Tensor, *others: Tensor) -> bool:
    return x.numel() >= _WORTH_COMPILING and can_tune(x, *others) and not recorded(x, *others)


def _by_channel(statistic: Tensor, channels: int) -> Tensor:
    repeated = statistic[..., None].expand(-1, -1, channels // statistic.shape[1])
    return repeated.flatten(1).contiguous()

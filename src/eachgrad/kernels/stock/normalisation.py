"""The per-sample gradients of a normalisation's scale and shift.

x is centred before it is multiplied, which keeps the digits that a large mean would cancel.
"""

from torch import Tensor

from eachgrad.precision import widened


def channel_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    mean, scale = (by_channel(widened(statistic), x.shape[1]) for statistic in (mean, scale))
    if x.ndim == 2:
        return (x - mean).mul_(scale) * g, widened(g)
    dims = tuple(range(2, x.ndim))
    centred = x - mean[(..., *[None] * len(dims))]
    return (centred * g).sum(dims).mul_(scale), g.sum(dims, dtype=centred.dtype)


def layer_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    centred = x - widened(mean)
    return (centred.mul_(scale) * g).sum(1), g.sum(1, dtype=centred.dtype)


def by_channel(statistic: Tensor, channels: int) -> Tensor:
    repeated = statistic[..., None].expand(-1, -1, channels // statistic.shape[1])
    return repeated.flatten(1).contiguous()

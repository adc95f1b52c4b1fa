"""The per-sample gradients of a normalisation's scale and shift, in one pass over x and g."""

from torch import Tensor

from eachgrad.kernels.switch import can_tune, recorded
from eachgrad.kernels.threads import parts_for

_WORTH_COMPILING = 1 << 16  # values


def channel_sums(x: Tensor, g: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ g (x − mean) and Σ g over positions, each of shape [samples, channels].

    x and g are [samples, channels, *size], and `mean` broadcasts to the results' shape.
    Centring first keeps the digits that a large mean would cancel.
    """
    samples, channels = x.shape[:2]
    mean = mean.expand(samples, channels)
    tunable = x.numel() >= _WORTH_COMPILING and can_tune(x, g, mean) and not recorded(x, g, mean)
    if tunable and (planar := x.is_contiguous()) | x.movedim(1, -1).is_contiguous():
        from eachgrad.kernels.channel_sums_kernel import normalisation_sums

        g = g.contiguous() if planar else g.movedim(1, -1).contiguous()
        sums = x.new_zeros(2, samples, channels)
        shape = (samples, channels, x.numel() // (samples * channels))
        parts = parts_for(samples * channels if planar else samples)
        normalisation_sums(parts, x, g, mean.contiguous(), sums, shape, planar)
        return sums[0], sums[1]
    if x.ndim == 2:
        return (x - mean).mul_(g), g
    positions = tuple(range(2, x.ndim))
    centred = x - mean[(..., *[None] * len(positions))]
    return centred.mul_(g).sum(positions), g.sum(positions)

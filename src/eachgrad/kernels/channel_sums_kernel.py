"""The tuned twin of `channel_sums`. Runs are summed in float32, and then added to the total."""

from typing import Any

from eachgrad.kernels import vectors as v
from eachgrad.kernels.compiling import Kernel, share

_RUN = 128  # vectors


@Kernel
def normalisation_sums(
    part: int,
    parts: int,
    x: Any,
    g: Any,
    mean: Any,
    sums: Any,
    shape: tuple[int, int, int],
    planar: bool,
) -> None:
    """Add to sums[2, samples, channels]. x and g are contiguous if `planar`, or channels-last."""
    v.keep_small(x)
    (samples, channels, positions), lanes = shape, v.lanes(x)
    shifts = v.shifted(sums, samples * channels)
    if planar:
        first, last = share(samples * channels, part, parts)
        for row in range(first, last):
            end = (row + 1) * positions
            for start in range(row * positions, end, _RUN * lanes):
                products = grads = v.splat(0, x)
                for i in range(start, min(start + _RUN * lanes, end), lanes):
                    grad = v.load_part(g, i, end - i)
                    products += (v.load_part(x, i, end - i) - mean[row]) * grad
                    grads += grad
                sums[row] += v.total(products)
                shifts[row] += v.total(grads)
        return
    first, last = share(samples, part, parts)
    for n in range(first, last):
        for start in range(n * positions, (n + 1) * positions, _RUN):
            for channel in range(0, channels, lanes):
                at, count = n * channels + channel, channels - channel
                centre = v.load_part(mean, at, count)
                products = grads = v.splat(0, x)
                for position in range(start, min(start + _RUN, (n + 1) * positions)):
                    i = position * channels + channel
                    grad = v.load_part(g, i, count)
                    products += (v.load_part(x, i, count) - centre) * grad
                    grads += grad
                v.store_part(sums, at, v.load_part(sums, at, count) + products, count)
                v.store_part(shifts, at, v.load_part(shifts, at, count) + grads, count)

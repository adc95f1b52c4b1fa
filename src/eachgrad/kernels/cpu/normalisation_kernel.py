"""The tuned twins of `channel_sums`. Short runs are summed apart, which keeps more digits."""

from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, helper, share

_RUN = 128  # vectors
_ROWS = 8  # of a layer at once: few enough for the hardware to prefetch each


@helper
def _add(sums: Any, at: int, vector: Any, count: int) -> None:
    if count >= v.lanes(sums):
        v.store(sums, at, v.load(sums, at) + vector)
    else:
        v.store_part(sums, at, v.load_part(sums, at, count) + vector, count)


@Kernel
def normalisation_sums(
    part: int,
    parts: int,
    x: Any,
    g: Any,
    mean: Any,
    scale: Any,
    sums: Any,
    shape: tuple[int, int, int, int],
    planar: bool,
) -> None:
    """Add to sums[2, samples, channels]. x and g are contiguous if `planar`, or channels-last.

    Only planar ones have their statistics by group; the others have them by channel.
    """
    v.keep_small(x)
    (samples, channels, groups, positions), lanes = shape, v.lanes(x)
    shifts = v.shifted(sums, samples * channels)
    if planar:
        first, last = share(samples * channels, part, parts)
        for row in range(first, last):
            end, group = (row + 1) * positions, row // (channels // groups)
            for start in range(row * positions, end, _RUN * lanes):
                products = grads = v.splat(0, x)
                for i in range(start, min(start + _RUN * lanes, end), lanes):
                    grad = v.load_part(g, i, end - i)
                    products += (v.load_part(x, i, end - i) - mean[group]) * grad
                    grads += grad
                sums[row] += v.total(products) * scale[group]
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
                _add(sums, at, products * v.load_part(scale, at, count), count)
                _add(shifts, at, grads, count)


@Kernel
def layer_normalisation_sums(
    part: int,
    parts: int,
    x: Any,
    g: Any,
    mean: Any,
    scale: Any,
    sums: Any,
    shape: tuple[int, int, int],
) -> None:
    """The same for contiguous [samples, positions, channels], with statistics by position."""
    v.keep_small(x)
    samples, positions, channels = shape
    first, last = share(samples, part, parts)
    for n in range(first, last):
        for start in range(n * positions, (n + 1) * positions, _ROWS):
            for channel in range(0, channels, v.lanes(x)):
                at, count = n * channels + channel, channels - channel
                products = grads = v.splat(0, x)
                for row in range(start, min(start + _ROWS, (n + 1) * positions)):
                    i = row * channels + channel
                    grad = v.load_part(g, i, count)
                    products += (v.load_part(x, i, count) - mean[row]) * scale[row] * grad
                    grads += grad
                _add(sums, at, products, count)
                _add(sums, samples * channels + at, grads, count)

"""Sums of outer products ``Σ x xᵀ``: of a layer's rows, and of a convolution's patches.

Images are [images, channels, *size], and ``positions`` is the size of the convolution's output.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise, product
from math import prod
from typing import Any

import torch
from torch import Tensor

from eachgrad.forms.base import chunks
from eachgrad.kernels.convolution import Geometry, patches

_SHIFTS_FROM_CHANNELS = 8  # With fewer to a group, the products are too thin to pay.


def of_rows(rows: Tensor) -> Tensor:
    """From [samples, groups, positions, size] to [groups, size, size]."""
    if rows.shape[2] >= rows.shape[3] and not rows.is_contiguous():
        return (rows.mT @ rows).sum(0)  # Smaller than the copy that one long product would need.
    joined = rows.transpose(0, 1).flatten(1, 2)
    return joined.mT @ joined


def spectrum(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, none below zero, and the eigenvectors of finite [groups, size, size]."""
    # In float32, the solver may fail to converge on a matrix of low rank. MPS has no float64.
    values, vectors = torch.linalg.eigh((moments.cpu() if moments.is_mps else moments).double())
    return values.clamp(min=0).to(moments), vectors.to(moments)


def patch_sums(images: Tensor, positions: Sequence[int], geometry: Geometry) -> Tensor:
    """Each image's sum of patches: [images, groups, patch size]."""
    return torch.cat([part.sum(2) for part in _unfolded(images, positions, geometry)])


def of_patches(images: Tensor, positions: Sequence[int], geometry: Geometry) -> Tensor:
    """[groups, patch size, patch size]"""
    overlapping = set(geometry.stride) == {1} and prod(geometry.kernel) > 1
    if overlapping and geometry.weight_shape[1] >= _SHIFTS_FROM_CHANNELS:
        return by_shifts(images, positions, geometry)
    return by_unfolding(images, positions, geometry)


def by_unfolding(images: Tensor, positions: Sequence[int], geometry: Geometry) -> Tensor:
    return reduce(Tensor.add_, map(of_rows, _unfolded(images, positions, geometry)))


def _unfolded(images: Tensor, positions: Sequence[int], geometry: Geometry) -> Iterator[Tensor]:
    values_each = geometry.groups * geometry.patch_size * prod(positions)
    for run in chunks(len(images), values_each, images.device):
        yield patches(images[run], (0, 0, *positions), geometry)


def by_shifts(images: Tensor, positions: Sequence[int], geometry: Geometry) -> Tensor:
    """For stride one: the same sum without the patches, in a sixth of the products for 3 × 3.

    The entry of two taps adds up each pixel times the pixel one shift away. Pairs of taps with the
    same shift differ only in the border pixels that they reach, so the image is cut into boxes,
    each box is multiplied once, and its product goes to every pair that covers it.
    """
    groups, channels, kernel = geometry.groups, geometry.weight_shape[1], geometry.kernel
    rank = len(kernel)
    # [groups, *size, images, channels], so that a run of pixels in a row is one matrix.
    pixels = images.reshape(len(images), groups, channels, *images.shape[2:])
    pixels = pixels.permute(1, *range(3, 3 + rank), 0, 2).contiguous()
    total = images.new_zeros(groups, channels, *kernel, channels, *kernel)
    every: Any = slice(None)
    for shift in product(*(range(1 - size, size) for size in kernel)):
        if shift < (0,) * rank:
            continue  # The transpose of the opposite shift.
        by_tap = images.new_zeros(*kernel, groups, channels, channels)
        runs = [
            _runs(d, shift[d], images.shape[2 + d], positions[d], geometry) for d in range(rank)
        ]
        for box in product(*runs):
            here, there, taps = zip(*box, strict=True)
            first, second = (pixels[(every, *part)].flatten(-3, -2) for part in (here, there))
            by_tap[taps] += (first.mT @ second).view(groups, -1, channels, channels).sum(1)
        for tap in product(*map(_taps, shift, kernel)):
            other = [index + step for index, step in zip(tap, shift, strict=True)]
            total[(every, every, *tap, every, *other)] = by_tap[tap]
            total[(every, every, *other, every, *tap)] = by_tap[tap].mT
    return total.view(groups, geometry.patch_size, geometry.patch_size)


def _taps(shift: int, length: int) -> range:
    """The taps that have another one ``shift`` further on."""
    return range(max(0, -shift), min(length, length - shift))


def _runs(
    dim: int, shift: int, size: int, positions: int, geometry: Geometry
) -> list[tuple[slice, slice, slice]]:
    """Along one dimension: runs of pixels, the same runs shifted, and the taps that read them."""
    distance, reach = shift * geometry.dilation[dim], {}
    for tap in _taps(shift, geometry.kernel[dim]):
        start = tap * geometry.dilation[dim] - geometry.padding[dim]
        reach[tap] = range(max(start, 0, -distance), min(start + positions, size, size - distance))
    cuts = sorted({end for pixels in reach.values() for end in (pixels.start, pixels.stop)})
    runs = []
    for start, stop in pairwise(cuts):
        if taps := [tap for tap, pixels in reach.items() if start in pixels]:
            shifted = slice(start + distance, stop + distance)
            runs.append((slice(start, stop), shifted, slice(taps[0], taps[-1] + 1)))
    return runs

"""Norms from Gram matrices. `stock.gram` has the method, and its guard against cancellation."""

import math

import torch
from torch import Tensor

from eachgrad.kernels import cuda
from eachgrad.kernels.cpu import gram as host
from eachgrad.kernels.devices import as_factors, is_cuda
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock import convolution
from eachgrad.kernels.stock import gram as stock
from eachgrad.precision import wide_dtype


def squared_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return |left[n]^T right[n]|^2, shape [samples], never below the truth but for 1 part in 1e3.

    `left` is [samples, positions, rows] and `right` is [samples, positions, columns]. Without
    cancellation the result is exact to rounding.

    >>> squared_norms(torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[2.0]]]))
    tensor([100.])
    """
    left, right = as_factors(left, right)
    if left.shape[1] == 1:
        return stock.rank_one_norms(left, right)
    if cuda.suits(left, right):
        from eachgrad.kernels.cuda import gram as tuned

        return tuned.squared_norms(left, right)
    if host.suits(left, right):
        return host.squared_norms(left, right, None, lambda rows: (left[rows], right[rows]))
    return stock.squared_norms(left, right)


def describe(left: Tensor, right: Tensor) -> str:
    """Name the kernel behind `squared_norms`."""
    if left.shape[1] == 1:
        return "product of norms"
    if cuda.suits(left, right):
        from eachgrad.kernels.cuda import gram as tuned

        if tuned.squared_norms.is_chosen(left, right):
            return tuned.squared_norms.name
    return "Gram matrices"


def patch_norms(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """The same for a convolution, whose right factor is the patches of x."""
    by_patches, by_pixels = convolution.patch_gram_costs(x.shape, g.shape, geometry)
    uses_pixels = by_pixels < by_patches and not is_cuda(x.device)  # It takes many launches.
    positions, pixels = math.prod(g.shape[2:]), math.prod(x.shape[2:])
    largest = pixels**2 if uses_pixels else positions * geometry.patch_size
    parts = convolution.chunks(x, g, geometry.groups * (largest + 2 * positions**2))
    norms = [_patch_norms(xs, gs, geometry, uses_pixels) for xs, gs in parts]
    if len(norms) == 1:
        return norms[0]
    return torch.cat([x.new_empty(0, dtype=wide_dtype(x.dtype)), *norms])


def _patch_norms(x: Tensor, g: Tensor, geometry: Geometry, uses_pixels: bool) -> Tensor:
    left, pixels = (convolution.by_group(t, geometry).flatten(0, 1).mT for t in (g, x))

    def right() -> Tensor:
        return convolution.patches(x, g.shape, geometry).flatten(0, 1)

    def factors(rows: Tensor) -> tuple[Tensor, Tensor]:
        return left[rows], right()[rows]

    if not uses_pixels:
        norms = squared_norms(left, right())
    elif host.suits(left, pixels):
        taps = host.taps_of(x.shape[2:], g.shape[2:], geometry)
        norms = host.squared_norms(left, pixels, taps, factors)
    else:
        second = convolution.patch_gram(x, g.shape, geometry)
        guard = stock.Guard.of(x.dtype, left.shape[2] + geometry.patch_size)
        norms = stock.from_grams(left @ left.mT, second, guard, factors)
    return norms if geometry.groups == 1 else norms.view(len(x), geometry.groups).sum(1)

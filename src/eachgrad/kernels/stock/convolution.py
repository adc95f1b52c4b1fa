"""Per-sample convolution weight gradients from stock PyTorch kernels, for any device and dtype.

Throughout, x is [samples, in, *size] and g, the output's gradient, is [samples, out, *size'].
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from eachgrad.kernels.devices import chunk_values, is_host
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.masking import masked
from eachgrad.kernels.stock.products import per_sample_view, without_weightless
from eachgrad.precision import cast, wide_dtype, widened

PRODUCT = "batched product of patches"
LOOP = "stock kernel per sample"
GROUPED = "one grouped stock kernel"

_CHUNK = 1 << 20  # Values in one chunk's temporaries on the host: about a cache.
# Below this many multiplications per sample, a call per sample costs more than its arithmetic.
_WORTH_A_CALL = 1 << 21
_PER_GRAM_ENTRY = 36  # multiplications that take as long as one pointwise step on one value


def dense_method(g_shape: Sequence[int], geometry: Geometry, device: torch.device) -> str:
    """Name the cheapest way to form each sample's gradient."""
    overlapping = math.prod(geometry.kernel) > math.prod(geometry.stride)
    if not overlapping or geometry.patch_size * geometry.groups <= geometry.weight_shape[0]:
        return PRODUCT  # the patches are no larger than x or g
    if not is_host(device):
        return GROUPED
    if math.prod(g_shape[2:]) * geometry.weight_size >= _WORTH_A_CALL:
        return LOOP
    return PRODUCT if geometry.groups == 1 else GROUPED


def gram_cost(x_shape: Sequence[int], g_shape: Sequence[int], geometry: Geometry) -> int:
    """What one sample's Gram-matrix norm costs, in multiplications."""
    outputs = math.prod(g_shape[2:]) ** 2 * (g_shape[1] + _PER_GRAM_ENTRY * geometry.groups)
    return outputs + min(patch_gram_costs(x_shape, g_shape, geometry))


def patch_gram_costs(
    x_shape: Sequence[int], g_shape: Sequence[int], geometry: Geometry
) -> tuple[int, int]:
    """From the patches themselves, and from the pixels' Gram matrix."""
    shifts = sum(geometry.kernel) * _PER_GRAM_ENTRY * geometry.groups
    positions, unfolded = math.prod(g_shape[2:]), geometry.groups * geometry.patch_size
    by_pixels = math.prod(x_shape[2:]) ** 2 * (x_shape[1] + shifts)
    return positions * (positions + _PER_GRAM_ENTRY) * unfolded, by_pixels


def patches(x: Tensor, g_shape: Sequence[int], geometry: Geometry) -> Tensor:
    """Return what each output position reads: [samples, groups, positions, patch size]."""
    dims = x.ndim - 2
    windows = torch.unflatten(_padded(x, g_shape, geometry), 1, (geometry.groups, -1))
    for dim in range(dims):
        windows = windows.unfold(3 + dim, geometry.spans[dim], geometry.stride[dim])
        windows = windows[..., :: geometry.dilation[dim]]
    positions, taps = range(3, 3 + dims), range(3 + dims, 3 + 2 * dims)
    shape = (len(x), geometry.groups, geometry.patch_size, math.prod(g_shape[2:]))
    return windows.permute(0, 1, 2, *taps, *positions).reshape(shape).mT


def weight_grads(x: Tensor, g: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    grads, done = x.new_empty(len(x), *geometry.weight_shape, dtype=dtype), 0
    for part in _chunks_of_grads(cast(x, dtype), cast(g, dtype), geometry):
        if len(part) == len(x):
            return part
        grads[done : done + len(part)] = part
        done += len(part)
    return grads


def dense_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None) -> Tensor:
    norms = [x.new_empty(0, dtype=wide_dtype(x.dtype))]
    for part in _chunks_of_grads(widened(x), widened(g), geometry):
        # sum() adds pairwise; vector_norm loses digits over millions of values.
        norms.append(masked(part, keep, spare=True).square_().flatten(1).sum(1))
    return torch.cat(norms)


def patch_gram(x: Tensor, g_shape: Sequence[int], geometry: Geometry) -> Tensor:
    """Two patches' inner product is the sum, over the taps, of their pixels' inner products.

    So the patches' Gram matrix is a sum of shifted copies of the pixels', one dimension at a time.
    """
    dims, pixels = x.ndim - 2, by_group(x, geometry).flatten(0, 1)
    products = (pixels.mT @ pixels).view(len(pixels), *x.shape[2:], *x.shape[2:])
    for dim, (size, count) in enumerate(zip(x.shape[2:], g_shape[2:], strict=True)):
        shape, stride = list(products.shape), geometry.stride[dim]
        shape[1 + dim] = shape[1 + dims + dim] = count
        summed = products.new_zeros(shape)
        for tap in range(geometry.kernel[dim]):
            shift = tap * geometry.dilation[dim] - geometry.padding[dim]
            first, last = max(0, -(shift // stride)), min(count, (size - 1 - shift) // stride + 1)
            if first < last:
                read = slice(first * stride + shift, (last - 1) * stride + shift + 1, stride)
                both = _on_both_sides(summed, dim, slice(first, last))
                both += _on_both_sides(products, dim, read)
        products = summed
    return products.view(len(pixels), math.prod(g_shape[2:]), -1)


def _on_both_sides(products: Tensor, dim: int, part: slice) -> Tensor:
    side = [part if other == dim else slice(None) for other in range(products.ndim // 2)]
    return products[(slice(None), *side, *side)]


def weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor | None) -> Tensor:
    x, g = widened(x), widened(g)
    if weights is not None:
        x, g = without_weightless(weights, x, g)
        weights = per_sample_view(weights.to(x.dtype), x)
        x, g = (x * weights, g) if x.numel() < g.numel() else (x, g * weights)
    return _summed(x, g, geometry)


def sum_of_squares(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    total = x.new_zeros(geometry.weight_shape, dtype=wide_dtype(x.dtype))
    for part in _chunks_of_grads(widened(x), widened(g), geometry):
        total += part.square_().sum(0)
    return total


def chunks(x: Tensor, g: Tensor, per_sample: int) -> Iterator[tuple[Tensor, Tensor]]:
    step = max(1, chunk_values(_CHUNK, x.device) // max(per_sample, 1))
    for first in range(0, len(x), step):
        yield (x, g) if step >= len(x) else (x[first : first + step], g[first : first + step])


def _chunks_of_grads(x: Tensor, g: Tensor, geometry: Geometry) -> Iterator[Tensor]:
    """Yield fresh [some samples, *weight shape] tensors, in order."""
    method, shape = dense_method(g.shape, geometry, x.device), geometry.weight_shape
    if method == LOOP:
        for n in range(len(x)):
            yield _summed(x[n : n + 1], g[n : n + 1], geometry)[None]
    elif method == PRODUCT:
        unfolded = geometry.groups * geometry.patch_size * math.prod(g.shape[2:])
        unfolded *= not geometry.is_pointwise  # Those patches are x itself.
        for xs, gs in chunks(x, g, geometry.weight_size + unfolded):
            yield (by_group(gs, geometry) @ patches(xs, gs.shape, geometry)).view(len(xs), *shape)
    else:
        for xs, gs in chunks(x, g, geometry.weight_size):
            count = len(xs)
            side_by_side = replace(
                geometry,
                weight_shape=(count * shape[0], *shape[1:]),
                groups=count * geometry.groups,
            )
            grads = _summed(xs.flatten(0, 1)[None], gs.flatten(0, 1)[None], side_by_side)
            yield grads.unflatten(0, (count, shape[0]))


def by_group(g: Tensor, geometry: Geometry) -> Tensor:
    """[samples, groups, out / groups, positions]"""
    samples, channels, *size = g.shape
    return g.reshape(samples, geometry.groups, channels // geometry.groups, math.prod(size))


def _padded(x: Tensor, g_shape: Sequence[int], geometry: Geometry) -> Tensor:
    """Pad x, and crop its far end, to exactly what the output positions read."""
    pads: list[int] = []
    for dim, before in enumerate(geometry.padding):
        read = (g_shape[2 + dim] - 1) * geometry.stride[dim] + geometry.spans[dim]
        before = min(before, read)  # A stride may step over all of x.
        pads = [before, read - before - x.shape[2 + dim], *pads]
    return F.pad(x, pads) if any(pads) else x


def _summed(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    if x.numel() == 0 or g.numel() == 0:
        return x.new_zeros(geometry.weight_shape)
    padding, zeros = geometry.padding, (0,) * (x.ndim - 2)
    sizes = zip(x.shape[2:], padding, geometry.spans, geometry.stride, strict=True)
    if tuple((size + 2 * p - span) // s + 1 for size, p, span, s in sizes) != g.shape[2:]:
        x, padding = _padded(x, g.shape, geometry), zeros
    weight = x.new_empty(geometry.weight_shape)  # only its shape is read
    settings = (geometry.stride, padding, geometry.dilation, False, zeros, geometry.groups)
    grads = torch.ops.aten.convolution_backward(g, x, weight, None, *settings, (False, True, False))
    summed: Tensor = grads[1]
    return summed

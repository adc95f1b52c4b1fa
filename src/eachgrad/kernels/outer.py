"""Per-sample gradients of a matrix product's weight, left[n]^T right[n], by the cheapest kernel.

Both factors are [samples, *groups, positions, width], in any float dtypes. Every result but that
of `written_out` is float32 or wider.
"""

import math

import torch
from torch import Tensor

from eachgrad.kernels import convolution, cpu, cuda, dense, gram, routes
from eachgrad.kernels.cpu import matmul as host
from eachgrad.kernels.devices import as_factors, chunk_values, is_cuda, written_dtype
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.operators import operator, wide_empty
from eachgrad.kernels.routes import Route
from eachgrad.kernels.stock import outer as stock
from eachgrad.kernels.stock.products import wide_product, without_weightless

_GRAM_VALUES = 1 << 22  # In one chunk's Gram matrices, on the host.


def route(left: Tensor, right: Tensor) -> Route:
    (*groups, positions, rows), columns = left.shape[1:], right.shape[-1]
    if positions == 1:
        return Route.GRAM
    held = positions * (rows + columns)
    if not is_cuda(left.device):
        return Route.GRAM if held < rows * columns else Route.WRITTEN
    count, itemsize = math.prod(groups), max(left.itemsize, right.itemsize)
    return routes.cheapest(positions, rows, columns, count, count * held, itemsize)


def products(left: Tensor, right: Tensor) -> Tensor:
    """Every sample's gradient."""
    left, right = as_factors(left, right)
    return wide_product(left.mT, right)


def written_out(left: Tensor, right: Tensor) -> Tensor:
    """The same to keep: on a GPU, bfloat16 stays so, as it does in a plain step."""
    left, right = as_factors(left, right)
    is_rounded = written_dtype(left.dtype) == left.dtype
    return left.mT @ right if is_rounded else wide_product(left.mT, right)


def squared_norms(left: Tensor, right: Tensor, keep: Tensor | None) -> Tensor:
    """Each gradient's squared norm over the coordinates in `keep`, shape [samples]."""
    if keep is None and left.dim() == 3 and left.shape[1] == 1:
        return gram.squared_norms(left, right)
    return _squared_norms(left, right, keep)


@operator("outer_norms", lambda left, right, _: wide_empty(left.shape[:1], left, right))
def _squared_norms(left: Tensor, right: Tensor, keep: Tensor | None) -> Tensor:
    if keep is not None or route(left, right) is not Route.GRAM:
        x, g, geometry = _as_convolution(left, right)
        keep = None if keep is None else keep.reshape(geometry.weight_shape)
        return convolution.product_norms(x, g, geometry, keep)
    values_each = math.prod(left.shape[1:-1]) * left.shape[-2]
    length = max(1, chunk_values(_GRAM_VALUES, left.device) // max(values_each, 1))
    runs = zip(left.split(length), right.split(length), strict=True)
    parts = [gram.squared_norms(a.flatten(0, -3), b.flatten(0, -3)) for a, b in runs]
    squares = parts[0] if len(parts) == 1 else torch.cat(parts)
    return squares if left.dim() == 3 else squares.view(len(left), -1).sum(1)


def _like_the_sum(left: Tensor, right: Tensor, weights: Tensor | None) -> Tensor:
    return wide_empty((*left.shape[1:-2], left.shape[-1], right.shape[-1]), left, right)


@operator("outer_sum", _like_the_sum)
def weighted_sum(left: Tensor, right: Tensor, weights: Tensor | None) -> Tensor:
    """Σ weights[n] left[n]^T right[n]. A weight of zero gives zero, even for NaN."""
    left, right = as_factors(left, right)
    if weights is not None and left.dim() == 3 and cuda.suits(left, right, weights):
        from eachgrad.kernels.cuda import convolution as tuned

        return tuned.outer_sum(left, right, weights)
    if _suits_the_host(left, right, weights):
        left, right = (left, right) if weights is None else without_weightless(weights, left, right)
        scales = None if weights is None else weights[:, None].expand(left.shape[:2]).flatten()
        return host.product(left.flatten(0, 1).T, right.flatten(0, 1), None, scales)
    return stock.weighted_sum(left, right, weights)


def _suits_the_host(left: Tensor, right: Tensor, weights: Tensor | None) -> bool:
    given = [left, right] if weights is None else [left, right, weights]
    (samples, *groups, positions, rows), columns = left.shape, right.shape[-1]
    return not groups and host.pays(rows, samples * positions, columns) and cpu.suits(*given)


def describe(left: Tensor, right: Tensor) -> str:
    """Name the kernel behind the unmasked norms, and any tuned one behind their sum."""
    (left, right), chosen = as_factors(left, right), route(left, right)
    if chosen is Route.WRITTEN:
        kernel = dense.describe(left[:, :1].to(written_dtype(left.dtype)))
        return f"batched product, {kernel}" if is_cuda(left.device) else "batched product"
    if chosen is Route.RECOMPUTED:
        kernel = convolution.describe_norms(*_as_convolution(left, right))
    else:
        kernel = gram.describe(left.flatten(0, -3), right.flatten(0, -3))
    weights = left.new_empty(len(left), dtype=torch.float32)
    if left.dim() == 3 and cuda.suits(left, right, weights):
        from eachgrad.kernels.cuda import convolution as tuned

        if tuned.outer_sum.is_chosen(left, right, weights):
            return f"{kernel}, {tuned.outer_sum.name}"
    return kernel + ", tuned product sum" * _suits_the_host(left, right, None)


def _as_convolution(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Geometry]:
    groups = math.prod(left.shape[1:-2])
    geometry = Geometry.of_product(left.shape[-1], right.shape[-1], groups)
    return right.mT.flatten(1, -2), left.mT.flatten(1, -2), geometry

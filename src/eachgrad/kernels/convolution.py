"""Per-sample gradients of a convolution's weight, each quantity by the cheapest exact kernel.

Throughout, x is the input, [samples, in, *size], and g is the output's gradient,
[samples, out, *size']: any strides, one to three spatial dimensions, both float32 or both float64.
For a transposed convolution, swap them; x may then be larger than the output positions need.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.kernels import stock_convolution as stock
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock_convolution import patches

__all__ = [
    "Geometry",
    "describe",
    "patches",
    "squared_norms",
    "sum_of_squares",
    "weight_grads",
    "weighted_sum",
]


def weight_grads(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return every sample's gradient: a fresh [samples, *weight shape] tensor of any strides."""
    return stock.weight_grads(x, g, geometry)


def squared_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None = None) -> Tensor:
    """Return each gradient's squared norm over the coordinates in `keep`, shape [samples]."""
    if keep is None and stock.gram_cost(g.shape, geometry) < 1:
        return stock.gram_norms(x, g, geometry)
    return stock.dense_norms(x, g, geometry, keep)


def weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor | None) -> Tensor:
    """Return the sum over samples of weights[n] times sample n's gradient."""
    return stock.weighted_sum(x, g, geometry, weights)


def sum_of_squares(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return the sum over samples of the squared gradients, in the weight's shape."""
    return stock.sum_of_squares(x, g, geometry)


def describe(
    x_shape: Sequence[int],
    g_shape: Sequence[int],
    geometry: Geometry,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """Name the kernel behind the unmasked norms."""
    if stock.gram_cost(g_shape, geometry) < 1:
        return stock.GRAM
    return stock.dense_method(g_shape, geometry, torch.device(device))

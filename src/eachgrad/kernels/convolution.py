"""Per-sample gradients of a convolution's weight, each quantity by the cheapest exact kernel.

Throughout, x is the input, [samples, in, *size], and g is the output's gradient,
[samples, out, *size']: any strides, one to three spatial dimensions, both float32 or both float64.
For a transposed convolution, swap them; x may then be larger than the output positions need.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.kernels import stock_convolution as stock
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock_convolution import patches
from eachgrad.kernels.switch import can_tune, recorded, tuned_enabled
from eachgrad.kernels.winograd import launch as winograd

__all__ = [
    "Geometry",
    "describe",
    "patches",
    "squared_norms",
    "sum_of_squares",
    "tuned_input_grads",
    "weight_grads",
    "weighted_sum",
]


def weight_grads(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return every sample's gradient: a fresh [samples, *weight shape] tensor of any strides."""
    kernel = winograd.weight_grads if _tuned(x, g, geometry) else stock.weight_grads
    return kernel(x, g, geometry)


def squared_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None = None) -> Tensor:
    """Return each gradient's squared norm over the coordinates in `keep`, shape [samples]."""
    tuned = _tuned(x, g, geometry)
    if keep is None and _gram_is_cheaper(x.shape, g.shape, geometry, tuned):
        return stock.gram_norms(x, g, geometry)
    return (winograd.squared_norms if tuned else stock.dense_norms)(x, g, geometry, keep)


def weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor | None) -> Tensor:
    """Return the sum over samples of weights[n] times sample n's gradient."""
    tuned = _tuned(x, g, geometry) and not recorded(weights)
    return (winograd.weighted_sum if tuned else stock.weighted_sum)(x, g, geometry, weights)


def sum_of_squares(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return the sum over samples of the squared gradients, in the weight's shape."""
    kernel = winograd.sum_of_squares if _tuned(x, g, geometry) else stock.sum_of_squares
    return kernel(x, g, geometry)


def tuned_input_grads(x: Tensor, g: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """Return the gradient of x, or None if no tuned kernel suits. Only x's layout is read."""
    if not (_tuned(x, g, geometry) and can_tune(weight)) or recorded(weight):
        return None
    channels_last = any(t.stride(1) == 1 and not t.is_contiguous() for t in (x, weight))
    if channels_last:
        result = x.new_empty(len(x), *x.shape[2:], x.shape[1]).movedim(-1, 1)
    else:
        result = x.new_empty(x.shape)
    winograd.input_grads(g, weight, geometry.padding, result)
    return result


def describe(
    x_shape: Sequence[int],
    g_shape: Sequence[int],
    geometry: Geometry,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """Name the kernels behind the unmasked norms and their sum."""
    tunable = dtype == torch.float32 and torch.device(device).type == "cpu" and tuned_enabled()
    tuned = tunable and winograd.pays(g_shape, geometry)
    if _gram_is_cheaper(x_shape, g_shape, geometry, tuned):
        return f"{stock.GRAM}, tuned Winograd sum" if tuned else stock.GRAM
    return (
        "tuned Winograd" if tuned else stock.dense_method(g_shape, geometry, torch.device(device))
    )


def _tuned(x: Tensor, g: Tensor, geometry: Geometry) -> bool:
    wanted = winograd.pays(g.shape, geometry) and x.numel() > 0 and g.numel() > 0
    return wanted and can_tune(x, g) and not recorded(x, g)


def _gram_is_cheaper(
    x_shape: Sequence[int], g_shape: Sequence[int], geometry: Geometry, tuned: bool
) -> bool:
    direct = math.prod(g_shape[2:]) * geometry.weight_size
    forming = winograd.cost(g_shape, geometry) if tuned else direct
    return stock.gram_cost(x_shape, g_shape, geometry) < forming

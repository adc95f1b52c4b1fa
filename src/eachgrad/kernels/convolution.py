"""Per-sample gradients of a convolution's weight, each quantity by the cheapest exact kernel.

Throughout, x is the input, [samples, in, *size], and g is the output's gradient,
[samples, out, *size']: any strides and float dtypes, and one to three spatial dimensions.
For a transposed convolution, swap them; x may then be larger than the output positions need.
Every result but that of `written_out` is float32 or wider.
"""

import math
from typing import Any

import torch
from torch import Tensor

from eachgrad.kernels import cpu, cuda, dense, gram, routes
from eachgrad.kernels.cpu.winograd import launch as winograd
from eachgrad.kernels.cpu.winograd.layout import PANEL
from eachgrad.kernels.devices import as_factors, is_cuda, written_dtype
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.operators import operator, wide_empty
from eachgrad.kernels.routes import Route
from eachgrad.kernels.stock import convolution as stock
from eachgrad.kernels.stock.convolution import patches
from eachgrad.kernels.stock.products import without_weightless
from eachgrad.kernels.switch import is_traced
from eachgrad.precision import wide_dtype

__all__ = [
    "Geometry",
    "describe",
    "describe_norms",
    "is_worth_writing_out",
    "may_tune_input_grads",
    "may_tune_outputs",
    "outputs",
    "patches",
    "product_norms",
    "squared_norms",
    "sum_of_squares",
    "tuned_input_grads",
    "weight_grads",
    "weighted_sum",
    "written_out",
]


def _like_each(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    return wide_empty((x.shape[0], *geometry.weight_shape), x, g)


def _like_written(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    return _like_each(x, g, geometry).to(written_dtype(as_factors(x, g)[0].dtype))


def _like_norms(x: Tensor, g: Tensor, *_: Any) -> Tensor:
    return wide_empty(x.shape[:1], x, g)


def is_worth_writing_out(x: Tensor, g: Tensor, geometry: Geometry) -> bool:
    """Whether the gradients are better kept than their factors."""
    if is_cuda(x.device):
        return _route_on_a_gpu(x, g, geometry) is Route.WRITTEN
    return len(x) * geometry.weight_size <= x.numel() + g.numel()


@operator("convolution_grads", _like_each)
def weight_grads(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return every sample's gradient: a fresh [samples, *weight shape] tensor of any strides."""
    x, g = as_factors(x, g)
    return _weight_grads(x, g, geometry, wide_dtype(x.dtype))


@operator("convolution_written_out", _like_written)
def written_out(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """The same to keep: on a GPU, bfloat16 may stay so, as it does in a plain step."""
    x, g = as_factors(x, g)
    return _weight_grads(x, g, geometry, written_dtype(x.dtype))


def _weight_grads(x: Tensor, g: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    if _suits_triton_writing(x, g, geometry, dtype):
        from eachgrad.kernels.cuda import convolution as tuned

        return tuned.weight_grads(x, g, geometry, dtype)
    if _suits_winograd(x, g, geometry):
        return winograd.weight_grads(x, g, geometry)
    return stock.weight_grads(x, g, geometry, dtype)


@operator("convolution_norms", _like_norms)
def squared_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None = None) -> Tensor:
    """Return each gradient's squared norm over the coordinates in `keep`, shape [samples]."""
    x, g = as_factors(x, g)
    if keep is None and _gram_is_cheaper(x, g, geometry):
        return gram.patch_norms(x, g, geometry)
    return product_norms(x, g, geometry, keep)


def product_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None) -> Tensor:
    """The same from the gradients themselves, which are not kept."""
    x, g = as_factors(x, g)
    if cuda.suits(x, g):
        from eachgrad.kernels.cuda import convolution as tuned

        return tuned.squared_norms(x, g, geometry, keep)
    kernel = winograd.squared_norms if _suits_winograd(x, g, geometry) else stock.dense_norms
    return kernel(x, g, geometry, keep)


@operator("convolution_sum", lambda x, g, geometry, _: wide_empty(geometry.weight_shape, x, g))
def weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor | None) -> Tensor:
    """Return Σ weights[n] times sample n's gradient. A weight of zero gives zero, even for NaN."""
    x, g = as_factors(x, g)
    given = [x, g] if weights is None else [x, g, weights]
    if cuda.suits(*given):
        from eachgrad.kernels.cuda import convolution as tuned

        ones = x.new_ones(len(x), dtype=torch.float32) if weights is None else weights
        return tuned.weighted_sum(x, g, geometry, ones)
    if _suits_winograd(x, g, geometry) and cpu.suits(*given):
        x, g = (x, g) if weights is None else without_weightless(weights, x, g)
        return winograd.weighted_sum(x, g, geometry, weights)
    return stock.weighted_sum(x, g, geometry, weights)


def sum_of_squares(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    """Return the sum over samples of the squared gradients, in the weight's shape."""
    x, g = as_factors(x, g)
    kernel = winograd.sum_of_squares if _suits_winograd(x, g, geometry) else stock.sum_of_squares
    return kernel(x, g, geometry)


def may_tune_input_grads(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `tuned_input_grads` is worth asking."""
    return cpu.serves(device, dtype)


def tuned_input_grads(x: Tensor, g: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """Return the gradient of x, or None if no tuned kernel suits. Only x's layout is read."""
    is_served = all(cpu.serves(t.device, t.dtype) and t.numel() for t in (x, g, weight))
    if not (is_served and winograd.pays(g.shape, geometry)):
        return None
    if not (is_traced() or cpu.suits(x, g, weight)):
        return None
    return _input_grads(g, weight, geometry, _is_channels_last(x, weight))


def may_tune_outputs(x: Tensor, weight: Tensor, output: Tensor, geometry: Geometry) -> bool:
    """Whether `outputs` can give what a stock convolution gave, and sooner."""
    is_served = cpu.serves(x.device, x.dtype) and x.numel() > 0 and output.numel() > 0
    is_full = min(geometry.weight_shape[:2]) >= PANEL
    return is_served and is_full and winograd.pays(output.shape, geometry)


def _empty_images(like: Tensor, channels: int, growth: list[int], channels_last: bool) -> Tensor:
    size = [length + more for length, more in zip(like.shape[2:], growth, strict=True)]
    if channels_last:
        return like.new_empty(like.shape[0], *size, channels).movedim(-1, 1)
    return like.new_empty(like.shape[0], channels, *size)


def _like_inputs(g: Tensor, weight: Tensor, geometry: Geometry, channels_last: bool) -> Tensor:
    growth = [k - 1 - 2 * p for k, p in zip(geometry.kernel, geometry.padding, strict=True)]
    return _empty_images(g, weight.shape[1], growth, channels_last)


def _like_outputs(x: Tensor, weight: Tensor, geometry: Geometry, channels_last: bool) -> Tensor:
    growth = [2 * p + 1 - k for k, p in zip(geometry.kernel, geometry.padding, strict=True)]
    return _empty_images(x, weight.shape[0], growth, channels_last)


@operator("winograd_input_grads", _like_inputs, is_contiguous=False)
def _input_grads(g: Tensor, weight: Tensor, geometry: Geometry, channels_last: bool) -> Tensor:
    result = _like_inputs(g, weight, geometry, channels_last)
    winograd.input_grads(g, weight, geometry.padding, result)
    return result


@operator("winograd_outputs", _like_outputs, is_contiguous=False)
def outputs(x: Tensor, weight: Tensor, geometry: Geometry, channels_last: bool) -> Tensor:
    """The convolution itself, without a bias. Ask `may_tune_outputs` first."""
    result = _like_outputs(x, weight, geometry, channels_last)
    winograd.outputs(x, weight, geometry.padding, result)
    return result


def _is_channels_last(*tensors: Tensor) -> bool:
    return any(t.stride(1) == 1 and not t.is_contiguous() for t in tensors)


def describe(x: Tensor, g: Tensor, geometry: Geometry) -> str:
    """Name the kernels behind the unmasked norms and their sum."""
    x, g = as_factors(x, g)
    if cuda.suits(x, g):
        return _describe_triton(x, g, geometry)
    if not _gram_is_cheaper(x, g, geometry):
        return describe_norms(x, g, geometry)
    return Route.GRAM.value + ", tuned Winograd sum" * _suits_winograd(x, g, geometry)


def describe_norms(x: Tensor, g: Tensor, geometry: Geometry) -> str:
    """Name the kernel behind `product_norms`."""
    if cuda.suits(x, g):
        from eachgrad.kernels.cuda import convolution as tuned

        if tuned.squared_norms.is_chosen(x, g, geometry, None):
            return tuned.squared_norms.name
    is_winograd = _suits_winograd(x, g, geometry)
    return "tuned Winograd" if is_winograd else stock.dense_method(g.shape, geometry, x.device)


def _describe_triton(x: Tensor, g: Tensor, geometry: Geometry) -> str:
    from eachgrad.kernels.cuda import convolution as tuned

    route, dtype = _route_on_a_gpu(x, g, geometry), written_dtype(x.dtype)
    if route is Route.WRITTEN:
        given, kernel = (x, g, geometry, dtype), stock.dense_method(g.shape, geometry, x.device)
        if _suits_triton_writing(*given) and tuned.weight_grads.is_chosen(*given):
            kernel = tuned.weight_grads.name
        return f"{kernel}, {dense.describe(x.new_empty(1, 1, dtype=dtype))}"
    if route is Route.GRAM:
        left, right = stock.by_group(g, geometry).mT, patches(x, g.shape, geometry)
        kernel = gram.describe(left.flatten(0, 1), right.flatten(0, 1))
    else:
        kernel = describe_norms(x, g, geometry)
    weights = x.new_empty(len(x), dtype=torch.float32)
    is_tuned = tuned.weighted_sum.is_chosen(x, g, geometry, weights)
    return f"{kernel}, {tuned.weighted_sum.name}" if is_tuned else kernel


def _suits_triton_writing(x: Tensor, g: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    is_for_cublas = geometry.is_pointwise and dtype == x.dtype
    return not is_for_cublas and cuda.suits(x, g)


def _suits_winograd(x: Tensor, g: Tensor, geometry: Geometry) -> bool:
    return winograd.pays(g.shape, geometry) and x.numel() > 0 and g.numel() > 0 and cpu.suits(x, g)


def _route_on_a_gpu(x: Tensor, g: Tensor, geometry: Geometry) -> Route:
    tile = geometry.weight_shape[0] // geometry.groups, geometry.patch_size, geometry.groups
    held, itemsize = math.prod(x.shape[1:]) + math.prod(g.shape[1:]), max(x.itemsize, g.itemsize)
    return routes.cheapest(math.prod(g.shape[2:]), *tile, held, itemsize)


def _gram_is_cheaper(x: Tensor, g: Tensor, geometry: Geometry) -> bool:
    if is_cuda(x.device):
        return _route_on_a_gpu(x, g, geometry) is Route.GRAM
    direct = math.prod(g.shape[2:]) * geometry.weight_size
    forming = winograd.cost(g.shape, geometry) if _suits_winograd(x, g, geometry) else direct
    return stock.gram_cost(x.shape, g.shape, geometry) < forming

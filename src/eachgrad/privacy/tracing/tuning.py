"""Faster ways to what a trace's stock calls give, where no record can reach another by them.

A tuner sees a call as it is recorded, and may name a function to compile in its place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eachgrad.kernels import convolution, matmul, pooling
from eachgrad.kernels.convolution import Geometry
from eachgrad.kernels.operators import packed
from eachgrad.privacy.tracing.calls import OperatorCall

aten, tuned = torch.ops.aten, torch.ops.eachgrad

ByImage = Callable[[Tensor], bool]  # Whether each slice of the first dimension is of one record.


def faster(call: OperatorCall, args: Any, result: Any, is_by_image: ByImage) -> OperatorCall | None:
    """``args`` are the real arguments of ``call``, and ``result`` is what it gave."""
    if call.func is aten.convolution.default and not args[6]:
        return _tuned_convolution(call, args, result, is_by_image)
    tuner = None if call.kwargs else _TUNERS.get(call.func)
    return None if tuner is None else tuner(call, args, result)


def _tuned_convolution(
    call: OperatorCall, args: Any, result: Tensor, is_by_image: ByImage
) -> OperatorCall | None:
    x, weight = args[:2]
    geometry = Geometry.of(weight.shape, *args[3:6], args[8])
    is_packed = result.is_contiguous() or result.movedim(1, -1).is_contiguous()
    if is_packed and convolution.may_tune_outputs(x, weight, result, geometry) and is_by_image(x):
        settings = tuple(packed(geometry)), result.stride(1) == 1
        return OperatorCall(_winograd, (*call.args[:3], *settings))
    return None


def _winograd(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], channels_last: bool
) -> Tensor:
    return _with_bias(tuned.winograd_outputs.default(x, weight, geometry, channels_last), bias)


def _with_bias(images: Tensor, bias: Tensor | None) -> Tensor:
    return images if bias is None else images + bias.view(-1, *[1] * (images.ndim - 2))


def _tuned_product(call: OperatorCall, args: Any, result: Tensor) -> OperatorCall | None:
    *bias, first, second = call.args
    if not matmul.may_tune(result) or (bias and args[0].shape != result.shape[1:]):
        return None
    return OperatorCall(tuned.product.default, (first, second, *(bias or [None])))


def _tuned_pooling(call: OperatorCall, args: Any, result: Tensor) -> OperatorCall | None:
    dims = 2 if call.func is aten.max_pool2d_with_indices_backward.default else 3
    suits = result.ndim == 2 + dims and pooling.may_tune(*args[1:6])
    return OperatorCall(tuned.pooling_grads.default, call.args[:2]) if suits else None


def _grows_by_blocks(x: Tensor, weight: Tensor, settings: Any) -> bool:
    """Whether each pixel of a transposed convolution's input makes a block of its own."""
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    is_plain = {*padding, *output_padding} == {0} and {*dilation, groups} == {1}
    is_tiled = is_transposed and is_plain and tuple(stride) == weight.shape[2:]
    return bool(is_tiled and x.numel() and matmul.may_tune(x))


def _tuned_growth(call: OperatorCall, args: Any, result: Tensor) -> OperatorCall | None:
    suits = _grows_by_blocks(args[0], args[1], args[3:9])
    return OperatorCall(_grown, call.args[:3]) if suits else None


def _tuned_growth_backward(call: OperatorCall, args: Any, result: Any) -> OperatorCall | None:
    suits = list(args[10]) == [True, False, False] and _grows_by_blocks(*args[1:3], args[4:10])
    return OperatorCall(_shrunk, (call.args[0], call.args[2])) if suits else None


def _grown(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dims, (samples, _, *size) = x.ndim - 2, x.shape
    blocks = tuned.product.default(weight.flatten(1).T, x.transpose(0, 1).flatten(1), None)
    blocks = blocks.view(*weight.shape[1:], samples, *size)
    sides = [axis for dim in range(dims) for axis in (2 + dims + dim, 1 + dim)]
    grown = [length * step for length, step in zip(size, weight.shape[2:], strict=True)]
    images = blocks.permute(1 + dims, 0, *sides).reshape(samples, weight.shape[1], *grown)
    return _with_bias(images, bias)


def _shrunk(g: Tensor, weight: Tensor) -> tuple[Tensor]:
    dims, steps = g.ndim - 2, weight.shape[2:]
    size = [length // step for length, step in zip(g.shape[2:], steps, strict=True)]
    blocks = g.reshape(*g.shape[:2], *[n for pair in zip(size, steps, strict=True) for n in pair])
    blocks = blocks.permute(1, *range(3, 3 + 2 * dims, 2), 0, *range(2, 2 + 2 * dims, 2))
    grads = tuned.product.default(weight.flatten(1), blocks.flatten(1 + dims).flatten(0, -2), None)
    return (grads.view(weight.shape[0], g.shape[0], *size).transpose(0, 1),)


_TUNERS: dict[Any, Callable[[OperatorCall, Any, Any], OperatorCall | None]] = {
    aten.mm.default: _tuned_product,
    aten.addmm.default: _tuned_product,
    aten.max_pool2d_with_indices_backward.default: _tuned_pooling,
    aten.max_pool3d_with_indices_backward.default: _tuned_pooling,
    aten.convolution.default: _tuned_growth,
    aten.convolution_backward.default: _tuned_growth_backward,
}

"""Faster ways to what a trace's stock calls give, where no record can reach another by them.

A tuner sees a call as it is recorded, and may name a function to compile in its place. Its
result must have the same strides, or a view of it could become a copy, and lose a write.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eachgrad.kernels import blockwise, convolution, matmul, pooling
from eachgrad.kernels.convolution import Geometry
from eachgrad.kernels.operators import packed
from eachgrad.privacy.tracing.calls import OperatorCall

aten, tuned = torch.ops.aten, torch.ops.eachgrad

ByImage = Callable[[Tensor], bool]  # Whether each slice of the first dimension is of one record.


def faster(call: OperatorCall, args: Any, result: Any, is_by_image: ByImage) -> OperatorCall | None:
    """``args`` are the real arguments of ``call``, and ``result`` is what it gave."""
    if call.kwargs:
        return None
    if call.func is aten.convolution.default:
        return _tuned_convolution(call, args, result, is_by_image)
    tuner = _TUNERS.get(call.func)
    return None if tuner is None else tuner(call, args, result)


def _tuned_convolution(
    call: OperatorCall, args: Any, result: Tensor, is_by_image: ByImage
) -> OperatorCall | None:
    x, weight, _, stride, padding, dilation, is_transposed, _, groups = args
    if _is_blockwise(result, x, weight, args[3:]):
        return OperatorCall(_blockwise, (*call.args[:3], is_transposed))
    geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
    if is_transposed or not (result.is_contiguous() or result.movedim(1, -1).is_contiguous()):
        return None
    if convolution.may_tune_outputs(x, weight, result, geometry) and is_by_image(x):
        settings = tuple(packed(geometry)), result.stride(1) == 1
        return OperatorCall(_winograd, (*call.args[:3], *settings))
    return None


def _tuned_input_grads(call: OperatorCall, args: Any, result: Any) -> OperatorCall | None:
    is_of_inputs = list(args[10]) == [True, False, False]
    if not (is_of_inputs and _is_blockwise(result[0], args[1], args[2], args[4:10])):
        return None
    return OperatorCall(_blockwise_backward, (call.args[0], call.args[2], args[7]))


def _is_blockwise(result: Tensor, x: Tensor, weight: Tensor, settings: Any) -> bool:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    is_plain = {*padding, *output_padding} == {0} and {*dilation, groups} == {1}
    is_tiled = is_plain and tuple(stride) == weight.shape[2:]
    return is_tiled and result.is_contiguous() and blockwise.may_tune(x, weight, is_transposed)


def _tuned_product(call: OperatorCall, args: Any, result: Tensor) -> OperatorCall | None:
    *bias, first, second = call.args
    if not matmul.may_tune(result) or (bias and args[0].shape != result.shape[1:]):
        return None
    return OperatorCall(tuned.product.default, (first, second, *(bias or [None])))


def _tuned_pooling(call: OperatorCall, args: Any, result: Tensor) -> OperatorCall | None:
    dims = 2 if call.func is aten.max_pool2d_with_indices_backward.default else 3
    suits = result.ndim == 2 + dims and result.is_contiguous() and pooling.may_tune(*args[1:6])
    return OperatorCall(tuned.pooling_grads.default, call.args[:2]) if suits else None


_TUNERS: dict[Any, Callable[[OperatorCall, Any, Any], OperatorCall | None]] = {
    aten.mm.default: _tuned_product,
    aten.addmm.default: _tuned_product,
    aten.max_pool2d_with_indices_backward.default: _tuned_pooling,
    aten.max_pool3d_with_indices_backward.default: _tuned_pooling,
    aten.convolution_backward.default: _tuned_input_grads,
}


def _winograd(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], channels_last: bool
) -> Tensor:
    return _with_bias(tuned.winograd_outputs.default(x, weight, geometry, channels_last), bias)


def _blockwise(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    return _with_bias(blockwise.outputs(x, weight, is_transposed).contiguous(), bias)


def _blockwise_backward(g: Tensor, weight: Tensor, is_transposed: bool) -> tuple[Tensor]:
    return (blockwise.input_grads(g, weight, is_transposed).contiguous(),)


def _with_bias(images: Tensor, bias: Tensor | None) -> Tensor:
    return images if bias is None else images + bias.view(-1, *[1] * (images.ndim - 2))

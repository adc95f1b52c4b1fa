"""Convolutions as matrix products, in one to three dimensions, with any groups and padding."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.kernels.convolution import Geometry, patches

__all__ = [
    "extract_bias_diagonal",
    "extract_weight_diagonal",
    "get_conv_function",
    "get_conv_module",
    "get_weight_gradient_factors",
    "unfold_by_conv",
    "unfold_input",
]

Conv: TypeAlias = nn.Conv1d | nn.Conv2d | nn.Conv3d


def _place(dimensions: int) -> int:
    if dimensions not in (1, 2, 3):
        raise InvalidArgument(f"There is no convolution in {dimensions!r} dimensions. Use 1 to 3.")
    return dimensions - 1


def get_conv_module(N: int) -> type[nn.Module]:
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[_place(N)]


def get_conv_function(N: int) -> Callable[..., Tensor]:
    return (F.conv1d, F.conv2d, F.conv3d)[_place(N)]


def unfold_input(module: Conv, input: Tensor) -> Tensor:
    """Return what each output position reads: [N, channels × kernel size, positions]."""
    rank = len(module.kernel_size)
    if getattr(module, "transposed", False) or input.dim() != rank + 2:
        raise InvalidArgument(
            f"Cannot unfold shape {list(input.shape)} for {module}. Give an ordinary convolution, "
            "and its input with a batch dimension."
        )
    mode = getattr(module, "padding_mode", "zeros")
    pads = internals.padding_by_side(module)
    if not isinstance(module.padding, str):  # Users also pass stand-ins with just the settings.
        pads = [side for size in reversed(module.padding) for side in (size, size)]
    padded = F.pad(input, list(pads or ()), "constant" if mode == "zeros" else mode)
    shape = (1, input.shape[1], *module.kernel_size)
    geometry = Geometry(shape, module.stride, (0,) * rank, module.dilation, groups=1)
    sizes = zip(padded.shape[2:], geometry.spans, geometry.stride, strict=True)
    positions = [(size - span) // step + 1 for size, span, step in sizes]
    return patches(padded, (0, 0, *positions), geometry)[:, 0].mT.contiguous()


def unfold_by_conv(input: Tensor, module: Conv) -> Tensor:
    """``unfold_input`` with its arguments the other way round."""
    return unfold_input(module, input)


def get_weight_gradient_factors(
    input: Tensor, grad_out: Tensor, module: Conv
) -> tuple[Tensor, Tensor]:
    """Return the unfolded input, and the output's gradient as [N, channels, positions]."""
    return unfold_input(module, input), grad_out.flatten(2)


def extract_weight_diagonal(
    module: Conv, unfolded_input: Tensor, S: Tensor, sum_batch: bool = True
) -> Tensor:
    """Return the weight's diagonal from the square root ``S``, [V, N, *output], at the output."""
    count, groups = len(unfolded_input), module.groups
    inputs = unfolded_input.reshape(count, groups, -1, unfolded_input.shape[2]).mT
    total = S.new_zeros(count, *module.weight.shape)
    for column in S:
        grads = column.reshape(count, groups, -1, inputs.shape[2]) @ inputs
        total = torch.addcmul(total, grads.view_as(total), grads.view_as(total))
    return total.sum(0) if sum_batch else total


def extract_bias_diagonal(module: nn.Module, S: Tensor, sum_batch: bool = True) -> Tensor:
    """The same for the bias."""
    return S.flatten(3).sum(3).square().sum((0, 1) if sum_batch else 0)

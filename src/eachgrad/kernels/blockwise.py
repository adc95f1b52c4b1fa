"""Convolutions whose windows tile the image, as products that a compiler can fuse around.

They are a UNet's transposed convolutions and its pointwise head, on which a stock kernel spends
most of its time in changing layouts.
"""

import torch
from torch import Tensor

from eachgrad.kernels import cpu, matmul

_MOST_OUTPUTS = 4  # Of a pointwise convolution. Each reads all of x.


def may_tune(x: Tensor, weight: Tensor, is_transposed: bool) -> bool:
    """For a convolution of one group, whose stride is its kernel, without padding or dilation."""
    if not (x.numel() and x.is_contiguous()):
        return False
    if is_transposed:
        return matmul.may_tune(x)
    is_thin = {*weight.shape[2:]} == {1} and len(weight) <= _MOST_OUTPUTS
    return is_thin and cpu.serves(x.device, x.dtype)


def outputs(x: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
    """Without a bias."""
    if not is_transposed:
        return (x.unsqueeze(1) * weight).sum(2)
    dims, (samples, _, *size) = x.ndim - 2, x.shape
    blocks = _product(weight.flatten(1).T, x.transpose(0, 1).flatten(1))
    blocks = blocks.view(*weight.shape[1:], samples, *size)
    sides = [axis for dim in range(dims) for axis in (2 + dims + dim, 1 + dim)]
    grown = [length * step for length, step in zip(size, weight.shape[2:], strict=True)]
    return blocks.permute(1 + dims, 0, *sides).reshape(samples, weight.shape[1], *grown)


def input_grads(g: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
    if not is_transposed:
        return (g.unsqueeze(2) * weight).sum(1)
    dims, steps = g.ndim - 2, weight.shape[2:]
    size = [length // step for length, step in zip(g.shape[2:], steps, strict=True)]
    blocks = g.reshape(*g.shape[:2], *[n for pair in zip(size, steps, strict=True) for n in pair])
    blocks = blocks.permute(1, *range(3, 3 + 2 * dims, 2), 0, *range(2, 2 + 2 * dims, 2))
    grads = _product(weight.flatten(1), blocks.flatten(1 + dims).flatten(0, -2))
    return grads.view(weight.shape[0], g.shape[0], *size).transpose(0, 1)


def _product(first: Tensor, second: Tensor) -> Tensor:
    result: Tensor = torch.ops.eachgrad.product.default(first, second, None)
    return result

"""GroupNorm with an activation from stock operations, for any device and dtype.

`forward` and `backward` can be differentiated and batched.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return F.relu(x) if activation == "relu" else F.silu(x)


def is_channels_last(x: Tensor) -> bool:
    """Whether x's channels are adjacent in memory, and its positions are not."""
    return x.ndim > 2 and x.stride(1) == 1 and not x.is_contiguous()


def packed(x: Tensor, channels_last: bool) -> Tensor:
    """x without gaps in one of the two layouts, for any rank. It is copied only if it must be."""
    if not channels_last:
        return x.contiguous()
    if x.ndim == 4:
        return x.contiguous(memory_format=torch.channels_last)
    moved = x.movedim(1, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: str | None,
) -> Tensor:
    """`weight` and `bias` are [channels]."""
    # PyTorch's channels-last CPU kernel loses the variance at a large mean; its other one does not.
    planar = x.contiguous()
    if planar.ndim > 3 and planar.stride(1) == 1:  # sizes of 1 let it pass for channels-last
        planar = planar.flatten(1).view(x.shape)
    if weight is None and bias is not None:  # PyTorch's backward pass fails on a bias alone
        weight = torch.ones_like(bias)
    if 0 in x.shape[2:]:  # torch 2.14 takes an empty batch, but not an empty image
        out = torch.group_norm(x.reshape(0, x.shape[1]), groups, weight, bias, eps).view(x.shape)
    else:
        out = torch.group_norm(planar, groups, weight, bias, eps)
    return activate(packed(out, is_channels_last(x)), activation)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, and of a weight and a bias that are [samples, channels]."""
    grouped = (len(x), groups, x.shape[1] // groups, -1)
    values, grad, scale = x.reshape(grouped), grad.reshape(grouped), weight.reshape(grouped)
    count = values.shape[2] * values.shape[3]
    centred = values - values.detach().mean((2, 3), keepdim=True)
    centred = centred - centred.mean((2, 3), keepdim=True)  # what the first mean's rounding left
    inverse = ((centred * centred).mean((2, 3), keepdim=True) + eps).rsqrt()
    if activation is not None:
        z = centred * (inverse * scale) + bias.reshape(grouped)
        if activation == "relu":
            grad = grad * (z > 0)
        else:
            sigmoid = z.sigmoid()
            grad = grad * (sigmoid * (1 + z * (1 - sigmoid)))
    bias_grad = grad.sum(3, keepdim=True)
    weight_grad = (grad * centred).sum(3, keepdim=True) * inverse
    shift = (bias_grad * scale).sum(2, keepdim=True) * (inverse / count)
    slope = (weight_grad * scale).sum(2, keepdim=True) * (inverse * inverse / count)
    x_grad = grad * (inverse * scale) - centred * slope - shift
    return x_grad.reshape(x.shape), weight_grad.reshape(weight.shape), bias_grad.reshape(bias.shape)


def both_ways(
    x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    """The output and the three gradients, by the very kernels that `forward` and autograd run."""
    (groups, eps, activation), aten = settings, torch.ops.aten
    wide, grad = x.float().contiguous(), grad.float().contiguous()
    sizes = *x.shape[:2], x[0, 0].numel(), groups
    z, mean, inverse = aten.native_group_norm(wide, weight, bias, *sizes, eps)
    if activation is not None:
        is_relu = activation == "relu"
        grad = aten.threshold_backward(grad, z, 0) if is_relu else aten.silu_backward(grad, z)
    grads = aten.native_group_norm_backward(grad, wide, mean, inverse, weight, *sizes, [True] * 3)
    results = (
        packed(t, is_channels_last(x)).to(x.dtype) for t in (activate(z, activation), grads[0])
    )
    return *results, *grads[1:]

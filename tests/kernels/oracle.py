"""Convolution weight gradients by autograd, one sample at a time, in float64."""

import torch
from torch.nn import functional as F

from eachgrad.kernels import convolution
from eachgrad.kernels.geometry import Geometry

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def convolve(x, weight, geometry):
    settings = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    return CONVOLUTIONS[x.ndim - 2](x, weight, None, *settings)


def problem(samples, width_in, width, size, kernel=3, stride=1, padding=1, dilation=1, groups=1):
    """Random float32 x and g, and their geometry. A setting is a number or one per dimension."""
    kernel, *settings = (
        (value,) * len(size) if isinstance(value, int) else tuple(value)
        for value in (kernel, stride, padding, dilation)
    )
    geometry = Geometry((width, width_in // groups, *kernel), *settings, groups)
    x = torch.randn(samples, width_in, *size)
    return x, torch.randn_like(convolve(x, torch.zeros(geometry.weight_shape), geometry)), geometry


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def one_at_a_time(x, g, geometry):
    weight = torch.zeros(geometry.weight_shape, dtype=torch.float64, requires_grad=True)
    grads = weight.new_zeros(len(x), *weight.shape)
    used = (..., *(slice(size) for size in g.shape[2:]))
    for n in range(len(x)):
        output = convolve(x[n : n + 1].double().cpu(), weight, geometry)[used]
        (grads[n],) = torch.autograd.grad(output, weight, g[n : n + 1].double().cpu())
    return grads


def assert_near(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest expected value."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=0, atol=tolerance * scale)


def check_every_quantity(x, g, geometry, tolerance=1e-4):
    grads = one_at_a_time(x, g, geometry)
    keep, weights = torch.rand(geometry.weight_shape) < 0.4, torch.randn(len(x), dtype=x.dtype)
    given = (x, g, geometry)
    pairs = [
        (convolution.weight_grads(*given), grads),
        (convolution.squared_norms(*given), grads.square().flatten(1).sum(1)),
        (
            convolution.squared_norms(*given, keep.to(x.device)),
            (grads * keep).square().flatten(1).sum(1),
        ),
        (convolution.weighted_sum(*given, None), grads.sum(0)),
        (
            convolution.weighted_sum(*given, weights.to(x.device)),
            torch.tensordot(weights.double(), grads, 1),
        ),
        (convolution.sum_of_squares(*given), grads.square().sum(0)),
    ]
    for actual, expected in pairs:
        assert (actual.dtype, actual.device) == (x.dtype, x.device)
        assert_near(actual, expected, tolerance)

"""Parameters used directly."""

from __future__ import annotations

import torch
from torch import nn

from tests.zoo.cases import (
    between_convs,
    case,
    chain,
    floats,
    make_case,
    parameter,
)


class ConstantInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.constant = parameter(3, 4, 4)
        self.noise_strength = parameter()
        self.style = nn.Linear(6, 3)
        self.conv = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, z, noise):
        x = self.constant.repeat(len(z), 1, 1, 1) * self.style(z)[:, :, None, None]
        return (self.conv(x) + self.noise_strength * noise).tanh()


@case
def constant_input_and_noise():
    return make_case(ConstantInput(), floats(6), floats(1, 4, 4))


class HeadwiseProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = parameter(2, 6, 3)

    def forward(self, x):
        return torch.einsum("ntd,hde->nthe", x, self.weight).flatten(2)


@case
def einsum_parameter():
    return make_case(chain(nn.Linear(3, 6), HeadwiseProjection()), floats(4, 3))


class ConvNeXtBlock(nn.Module):
    """Layer scale, after linear layers that act on a channels-last 4D tensor."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.mlp = chain(nn.Linear(4, 6), nn.Linear(6, 4))
        self.gamma = parameter(4)

    def forward(self, x):
        return x + (self.gamma * self.mlp(self.norm(x.movedim(1, -1)))).movedim(-1, 1)


@case
def layer_scale():
    return between_convs(ConvNeXtBlock())


class ScaledSine(torch.autograd.Function):
    """``sin(x * scale)``, written in the common style with ``ctx`` in ``forward``."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x * scale).sin()

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        inner = grad * (x * scale).cos()
        return inner * scale, (inner * x).sum(0)


class SineLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = parameter(6)

    def forward(self, x):
        return ScaledSine.apply(x, self.scale)


@case
def custom_function():
    return make_case(chain(nn.Linear(3, 6), SineLayer(), nn.Linear(6, 2)), floats(3))

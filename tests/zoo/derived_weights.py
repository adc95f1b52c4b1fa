"""Weights that are functions of parameters."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from tests.zoo.cases import (
    Case,
    between_convs,
    case,
    floats,
    make_case,
    parameter,
)


class StandardisedConv(nn.Conv2d):
    def forward(self, x):
        var, mean = torch.var_mean(self.weight, dim=(1, 2, 3), keepdim=True)
        weight = (self.weight - mean) * (var + 1e-5).rsqrt()
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


@case
def weight_standardised():
    return between_convs(StandardisedConv(4, 4, 3, padding=1))


@case
def weight_normed():
    return between_convs(weight_norm(nn.Conv2d(4, 4, 3)))


@case
def spectral_normed_eval():
    conv = spectral_norm(nn.Conv2d(4, 4, 3))
    conv.parametrizations.eval()  # Stops the power iteration, which changes buffers.
    return between_convs(conv)


class ModulatedConv(nn.Module):
    """StyleGAN2's layer: a style scales the input channels; outputs are demodulated.

    Unfused, it scales activations around one shared convolution. Fused, each sample
    has its own kernel and the batch is folded into the convolution's groups.
    """

    def __init__(self, c_in, c_out, style_dim, fused, transposed):
        super().__init__()
        self.affine = nn.Linear(style_dim, c_in)
        self.weight = parameter(c_out, c_in, 3, 3)
        self.bias = parameter(c_out)
        self.fused = fused
        self.transposed = transposed

    def convolve(self, x, kernels):
        """``kernels`` is ``[groups, out, in, height, width]``."""
        groups = len(kernels)
        if self.transposed:
            weight = kernels.transpose(1, 2).flatten(0, 1)
            return F.conv_transpose2d(x, weight, stride=2, groups=groups)
        return F.conv2d(x, kernels.flatten(0, 1), padding=1, groups=groups)

    def forward(self, x, latent):
        style = self.affine(latent) + 1
        kernels = self.weight * style[:, None, :, None, None]
        dcoefs = (kernels.square().sum((2, 3, 4)) + 1e-8).rsqrt()
        if self.fused:
            kernels = kernels * dcoefs[:, :, None, None, None]
            y = self.convolve(x.reshape(1, -1, *x.shape[2:]), kernels)
            y = y.reshape(len(x), -1, *y.shape[2:])
        else:
            y = self.convolve(x * style[:, :, None, None], self.weight[None])
            y = y * dcoefs[:, :, None, None]
        return F.leaky_relu(y + self.bias[:, None, None], 0.2)


class StyleBlock(nn.Module):
    def __init__(self, **form):
        super().__init__()
        self.mapping = nn.Linear(3, 6)
        self.conv = ModulatedConv(2, 4, 6, **form)
        self.to_rgb = nn.Conv2d(4, 3, 1)

    def forward(self, x, z):
        return self.to_rgb(self.conv(x, self.mapping(z).tanh()))


def style_case(**form) -> Case:
    return make_case(StyleBlock(**form), floats(2, 4, 3), floats(3))


@case
def modconv_unfused():
    return style_case(fused=False, transposed=False)


@case
def modconv_fused():
    return style_case(fused=True, transposed=False)


@case
def modconv_unfused_transposed():
    return style_case(fused=False, transposed=True)


@case
def modconv_fused_transposed():
    return style_case(fused=True, transposed=True)

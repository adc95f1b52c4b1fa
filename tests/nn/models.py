"""Small models that use every layer."""

import torch
from torch import nn

import eachgrad as eg


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping = nn.Linear(3, 5)
        self.grow = eg.nn.ModulatedConv2d(2, 4, 3, 5, up=2, flip_weight=False, noise=True)
        self.norm = eg.nn.GroupNorm(2, 4, activation="silu")
        self.mix = eg.nn.WSConv2d(4, 4, 3, padding=1)
        self.shrink = eg.nn.ModulatedConv2d(4, 3, 3, 5, down=2)
        self.to_rgb = eg.nn.ModulatedConv2d(3, 2, 1, 5, demodulate=False)

    def forward(self, x, latent, noise):
        style = self.mapping(latent).tanh()
        x = self.mix(self.norm(self.grow(x, style, noise)))
        return self.to_rgb(self.shrink(x, style).tanh(), style)


def generator_inputs(batch, height=3, width=4, dtype=torch.float32):
    shapes = [(batch, 2, height, width), (batch, 3), (batch, 1, 2 * height, 2 * width)]
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes)

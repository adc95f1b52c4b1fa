"""Small models whose sizes do not divide by 2 or by 3."""

import torch
import torch.nn.functional as F
from torch import nn

import eachgrad as eg
from tests.parallel.oracle import randn


class Then(nn.Module):
    """A layer, and then a function of its output."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


class UNet(nn.Module):
    def __init__(self, rank=2, width=6):
        super().__init__()
        conv, transposed, pool = (
            getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "MaxPool")
        )

        def block(width_in, width, groups):
            return nn.Sequential(
                *(conv(width_in, width, 3, padding=1, bias=False), nn.GroupNorm(groups, width)),
                *(nn.ReLU(inplace=True), conv(width, width, 3, padding=1)),
                eg.nn.GroupNorm(groups, width, activation="silu"),
            )

        self.down = nn.ModuleList([block(1, width, 2), block(width, 9, 3)])
        self.bottom = block(9, 10, 2)
        self.grow = nn.ModuleList([transposed(10, 9, 2, 2), transposed(9, width, 2, 2)])
        self.up = nn.ModuleList([block(18, 9, 1), block(2 * width, width, 3)])
        self.pool, self.head = pool(2), conv(width, 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class StyleBlock(nn.Module):
    """A StyleGAN2 synthesis block on a learned constant, with noise and a skip to RGB."""

    def __init__(self):
        super().__init__()
        self.constant = nn.Parameter(torch.randn(1, 7, 7, 4))
        self.mapping = nn.Linear(4, 4)
        self.first_rgb = eg.nn.ModulatedConv2d(7, 3, 1, 4, demodulate=False)
        self.grow = eg.nn.ModulatedConv2d(7, 5, 3, 4, up=2, noise=True)
        self.refine = eg.nn.ModulatedConv2d(5, 5, 3, 4, noise=True)
        self.rgb = eg.nn.ModulatedConv2d(5, 3, 1, 4, demodulate=False)

    def forward(self, latent, noise=None):
        style = self.mapping(latent).tanh()
        x = self.constant.expand(len(latent), -1, -1, -1)
        image = F.interpolate(self.first_rgb(x, style), scale_factor=2, mode="bilinear")
        x = F.leaky_relu(self.grow(x, style, noise), 0.2)
        x = F.leaky_relu(self.refine(x, style, noise), 0.2)
        return image + self.rgb(x, style)


def critic():
    return nn.Sequential(
        *(eg.nn.WSConv2d(5, 7, 3, padding=1), nn.GroupNorm(1, 7), nn.SiLU()),
        *(nn.Conv2d(7, 5, 4, stride=2, padding=1), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)),
    )


# Each gives a model, and its inputs for a batch of three.
MODELS = {
    "unet": lambda: (UNet(), randn(3, 1, 20, 8)),
    "3d unet": lambda: (UNet(3), randn(3, 1, 12, 4, 4)),
    "style block": lambda: (StyleBlock(), randn(3, 4), randn(3, 1, 14, 8)),
    "critic": lambda: (critic(), randn(3, 5, 11, 6)),
}

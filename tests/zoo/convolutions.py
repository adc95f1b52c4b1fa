"""Convolutions."""

from __future__ import annotations

import torch
from torch import nn

from tests.zoo.cases import (
    case,
    chain,
    floats,
    make_case,
)


class UNet(nn.Module):
    """One level down and up again, with GroupNorm and a concatenated skip."""

    def __init__(self, conv, conv_transpose, pool):
        super().__init__()

        def block(c_in, c_out):
            return nn.Sequential(
                conv(c_in, c_out, 3, padding=1, bias=False), nn.GroupNorm(2, c_out), nn.ReLU()
            )

        self.encode = block(2, 4)
        self.pool = pool(2)
        self.bottom = block(4, 6)
        self.up = conv_transpose(6, 4, 2, stride=2)
        self.decode = block(8, 4)
        self.head = conv(4, 1, 1)

    def forward(self, x):
        skip = self.encode(x)
        x = self.up(self.bottom(self.pool(skip)))
        return self.head(self.decode(torch.cat([x, skip], dim=1)))


@case
def unet2d():
    return make_case(UNet(nn.Conv2d, nn.ConvTranspose2d, nn.MaxPool2d), floats(2, 8, 6))


@case
def unet3d():
    return make_case(UNet(nn.Conv3d, nn.ConvTranspose3d, nn.MaxPool3d), floats(2, 4, 4, 6))


@case
def conv1d_grouped():
    conv = nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)
    return make_case(chain(conv, nn.Conv1d(6, 2, 2)), floats(4, 12))


@case
def conv2d_grouped():
    conv = nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
    return make_case(chain(conv, nn.Conv2d(6, 2, 2)), floats(4, 8, 7))


@case
def conv3d_grouped():
    conv = nn.Conv3d(4, 6, (2, 3, 2), stride=(1, 2, 1), padding=1, dilation=(2, 1, 1), groups=2)
    return make_case(chain(conv, nn.Conv3d(6, 2, 1)), floats(4, 4, 6, 3))


@case
def conv_depthwise():
    conv = nn.Conv2d(3, 6, 3, padding=1, groups=3)
    return make_case(chain(conv, nn.Conv2d(6, 2, 1)), floats(3, 6, 4))


@case
def conv_transpose_grouped():
    options = {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2, "groups": 2}
    model = chain(
        nn.ConvTranspose3d(2, 4, 2, **options),
        nn.Flatten(2, 3),
        nn.ConvTranspose2d(4, 6, (2, 3), **options),
        nn.Flatten(2, 3),
        nn.ConvTranspose1d(6, 2, 3, **options),
    )
    return make_case(model, floats(2, 1, 2, 2))


@case
def conv_same_even_kernel():
    conv = nn.Conv2d(2, 3, (4, 2), padding="same")
    return make_case(chain(conv, nn.Conv2d(3, 2, 1)), floats(2, 6, 7))


@case
def conv_reflect():
    conv = nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")
    return make_case(chain(conv, nn.Conv2d(3, 2, 1)), floats(2, 6, 4))


@case
def conv_circular():
    conv = nn.Conv1d(2, 3, 3, padding=2, padding_mode="circular")
    return make_case(chain(conv, nn.Conv1d(3, 2, 1)), floats(2, 7))


@case
def conv_channels_last():
    """An image that was height-width-channel in memory, as ``permute`` leaves it."""
    image = floats(6, 4, 3).permute(0, 3, 1, 2)
    return make_case(chain(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 2, 1)), image)


class InplaceResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 3, 1)
        self.conv1 = nn.Conv2d(3, 3, 3, padding=1)
        self.conv2 = nn.Conv2d(3, 3, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        identity = self.stem(x)
        out = self.conv2(self.relu(self.conv1(identity)))
        out += identity
        return self.relu(out)


@case
def inplace_residual():
    return make_case(InplaceResidual(), floats(2, 4, 6))

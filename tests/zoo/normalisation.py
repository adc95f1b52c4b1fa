"""Normalisation and activations."""

from __future__ import annotations

from torch import nn

from tests.zoo.cases import (
    between_convs,
    case,
    chain,
    floats,
    make_case,
)


@case
def instance_norm():
    return between_convs(nn.InstanceNorm2d(4, affine=True))


@case
def batch_norm_eval():
    norm = nn.BatchNorm2d(4).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2.0)
    return between_convs(norm)


@case
def prelu():
    return between_convs(nn.PReLU(4))


@case
def layer_and_rms_norm():
    model = chain(nn.Linear(3, 6), nn.LayerNorm(6), nn.RMSNorm(6), nn.Linear(6, 2))
    return make_case(model, floats(4, 3))

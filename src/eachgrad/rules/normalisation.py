"""The scales and shifts of Group, Layer, RMS and eval-mode BatchNorm.

InstanceNorm repeats its parameters once per sample, and RMSNorm on the CPU multiplies by its
weight, so both are broadcast parameters.
"""

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form
from eachgrad.graph import nodes
from eachgrad.rules.broadcast import is_broadcast, summed
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def _over_positions(tensor: Tensor) -> Tensor:
    """[batch, channels, *size] summed to [batch, channels]."""
    return tensor.sum(tuple(range(2, tensor.dim()))) if tensor.dim() > 2 else tensor


def _channel_form(site: Site, terms: Tensor) -> Form:
    return Dense(site.by_sample(terms).sum(1))


def _centred_products(site: Site, mean: Tensor) -> Tensor:
    """Σ grad × (input − mean) over positions. Centring first keeps the digits of a large mean."""
    x = site.saved("input")
    centred = x - mean.view(*mean.shape, *[1] * (x.dim() - 2))
    return _over_positions(centred.mul_(site.grad))


@rule("NativeGroupNormBackward0", 1, reads=["input", "group", "result1", "result2"])
def group_norm_weight(site: Site) -> Form:
    batch, channels = site.output_shape[:2]
    groups = site.saved("group")
    mean, inverse_deviation = (
        site.saved(name).view(batch, groups, 1).expand(-1, -1, channels // groups).flatten(1)
        for name in ("result1", "result2")
    )
    return _channel_form(site, _centred_products(site, mean) * inverse_deviation)


@rule("NativeGroupNormBackward0", 2)
@rule("NativeBatchNormBackward0", 2)
@rule("CudnnBatchNormBackward0", 2)
def channel_bias(site: Site) -> Form:
    return _channel_form(site, _over_positions(site.grad))


def _uses_running_statistics(site: Site) -> bool:
    return site.along(0) and not site.saved("training")


_RUNNING = ["input", "training", "running_mean", "running_var"]


@rule("NativeBatchNormBackward0", 1, when=_uses_running_statistics, reads=[*_RUNNING, "eps"])
@rule("CudnnBatchNormBackward0", 1, when=_uses_running_statistics, reads=[*_RUNNING, "epsilon"])
def batch_norm_weight(site: Site) -> Form:
    eps = site.saved("eps" if nodes.saves(site.node, "eps") else "epsilon")
    products = _centred_products(site, site.saved("running_mean"))
    return _channel_form(site, products * torch.rsqrt(site.saved("running_var") + eps))


def _outside_the_layer(site: Site) -> bool:
    return site.along(*range(len(site.output_shape) - len(site.shape)))


@rule("NativeLayerNormBackward0", 1, when=_outside_the_layer, reads=["input", "result1", "result2"])
def layer_norm_weight(site: Site) -> Form:
    normalised = (site.saved("input") - site.saved("result1")).mul_(site.saved("result2"))
    return summed(site, normalised.mul_(site.grad))


@rule("NativeLayerNormBackward0", 2, when=is_broadcast)
def layer_norm_bias(site: Site) -> Form:
    return summed(site, site.grad)


@rule("FusedRmsNormBackward0", 1, when=_outside_the_layer, reads=["input", "result1"])
def rms_norm_weight(site: Site) -> Form:
    return summed(site, (site.saved("input") * site.saved("result1")).mul_(site.grad))

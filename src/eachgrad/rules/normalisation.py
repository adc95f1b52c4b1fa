"""The scales and shifts of Group, Layer, RMS and eval-mode BatchNorm.

InstanceNorm repeats its parameters once per sample, and RMSNorm on the CPU multiplies by its
weight, so both are broadcast parameters.
"""

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form
from eachgrad.graph import nodes
from eachgrad.kernels.channel_sums import channel_sums
from eachgrad.rules.broadcast import summed
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def _over_positions(tensor: Tensor) -> Tensor:
    """[batch, channels, *size] summed to [batch, channels]."""
    return tensor.sum(tuple(range(2, tensor.dim()))) if tensor.dim() > 2 else tensor


def _channel_form(site: Site, terms: Tensor) -> Form:
    return Dense(site.by_sample(terms).sum(1))


def _per_channel(site: Site, name: str) -> Tensor:
    """A GroupNorm's statistic, as [batch, channels]."""
    batch, channels = site.output_shape[:2]
    groups = site.saved("group")
    statistic: Tensor = site.saved(name).view(batch, groups, 1)
    return statistic.expand(-1, -1, channels // groups).flatten(1)


def _group_sums(site: Site) -> tuple[Tensor, Tensor]:
    return channel_sums(site.saved("input"), site.grad, _per_channel(site, "result1"))


@rule("NativeGroupNormBackward0", 1, reads=["input", "group", "result1", "result2"])
def group_norm_weight(site: Site) -> Form:
    return _channel_form(site, site.once(_group_sums)[0] * _per_channel(site, "result2"))


@rule("NativeGroupNormBackward0", 2, reads=["input", "group", "result1"])
def group_norm_bias(site: Site) -> Form:
    return _channel_form(site, site.once(_group_sums)[1])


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
    products = channel_sums(site.saved("input"), site.grad, site.saved("running_mean"))[0]
    return _channel_form(site, products * torch.rsqrt(site.saved("running_var") + eps))


def _outside_the_layer(site: Site) -> bool:
    return site.along(*range(len(site.output_shape) - len(site.shape)))


@rule("NativeLayerNormBackward0", 1, when=_outside_the_layer, reads=["input", "result1", "result2"])
def layer_norm_weight(site: Site) -> Form:
    normalised = (site.saved("input") - site.saved("result1")).mul_(site.saved("result2"))
    return summed(site, normalised.mul_(site.grad))


@rule("NativeLayerNormBackward0", 2, when=_outside_the_layer)
def layer_norm_bias(site: Site) -> Form:
    return summed(site, site.grad)


@rule("FusedRmsNormBackward0", 1, when=_outside_the_layer, reads=["input", "result1"])
def rms_norm_weight(site: Site) -> Form:
    return summed(site, (site.saved("input") * site.saved("result1")).mul_(site.grad))

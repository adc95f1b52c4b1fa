"""The scales and shifts of Group, Layer, RMS and eval-mode BatchNorm.

InstanceNorm repeats its parameters once per sample, and RMSNorm on the CPU multiplies by its
weight, so both are broadcast parameters.
"""

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form
from eachgrad.graph import nodes
from eachgrad.kernels.normalisation import channel_sums, layer_sums
from eachgrad.rules.broadcast import over_channels
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site

_STATISTICS = ("result1", "result2")  # The mean, and the inverse deviation.


def _group_sums(site: Site) -> tuple[Tensor, Tensor]:
    mean, scale = (site.narrow(name).view(site.output_shape[0], -1) for name in _STATISTICS)
    return channel_sums(site.narrow("input"), site.narrow_grad, mean, scale)


@rule("NativeGroupNormBackward0", 1, reads=["input", *_STATISTICS])
@rule("NativeGroupNormBackward0", 2, reads=["input", *_STATISTICS])
def group_norm(site: Site) -> Form:
    return over_channels(site, site.once(_group_sums)[site.slot - 1])


@rule("NativeBatchNormBackward0", 2)
@rule("CudnnBatchNormBackward0", 2)
def channel_bias(site: Site) -> Form:
    return over_channels(site, site.narrow_grad)


def _uses_running_statistics(site: Site) -> bool:
    return site.along(0) and not site.saved("training")


_RUNNING = ["input", "training", "running_mean", "running_var"]


@rule("NativeBatchNormBackward0", 1, when=_uses_running_statistics, reads=[*_RUNNING, "eps"])
@rule("CudnnBatchNormBackward0", 1, when=_uses_running_statistics, reads=[*_RUNNING, "epsilon"])
def batch_norm_weight(site: Site) -> Form:
    eps = site.saved("eps" if nodes.saves(site.node, "eps") else "epsilon")
    statistics = site.saved("running_mean"), torch.rsqrt(site.saved("running_var") + eps)
    mean, scale = (statistic.expand(site.output_shape[:2]) for statistic in statistics)
    return over_channels(site, channel_sums(site.narrow("input"), site.narrow_grad, mean, scale)[0])


def _outside_the_layer(site: Site) -> bool:
    return site.along(*range(len(site.output_shape) - len(site.shape)))


def _layer_sums(site: Site) -> tuple[Tensor, Tensor]:
    return _sums_by_position(site, *map(site.narrow, _STATISTICS))


def _sums_by_position(site: Site, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    tensors, layer = (site.narrow("input"), site.narrow_grad, mean, scale), -len(site.shape)
    rows = (site.by_sample(tensor).flatten(layer).unsqueeze(1).flatten(1, -2) for tensor in tensors)
    return layer_sums(*rows)


@rule("NativeLayerNormBackward0", 1, when=_outside_the_layer, reads=["input", *_STATISTICS])
@rule("NativeLayerNormBackward0", 2, when=_outside_the_layer, reads=["input", *_STATISTICS])
def layer_norm(site: Site) -> Form:
    return Dense(site.once(_layer_sums)[site.slot - 1].view(site.count, *site.shape))


@rule("FusedRmsNormBackward0", 1, when=_outside_the_layer, reads=["input", "result1"])
def rms_norm_weight(site: Site) -> Form:
    scale = site.narrow("result1")
    products, _ = _sums_by_position(site, torch.zeros_like(scale), scale)
    return Dense(products.view(site.count, *site.shape))

"""Swapping BatchNorm, which mixes records, for GroupNorm, which does not."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from eachgrad.errors import InvalidArgument
from eachgrad.privacy import arguments

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_PLAIN_FORWARDS = {kind.forward for kind in _PLAIN}


def replace_batch_norm(model: nn.Module, groups: int = 32) -> nn.Module:
    """Replace every BatchNorm layer by a GroupNorm, in place, and return the model.

    Each layer keeps its scale and bias, the same parameter objects, and loses its running
    statistics, so the model's outputs change. It gets as many groups as divide its channels, up
    to ``groups``. BatchNorm1d may see no positions at all, so its groups keep at least eight
    channels, if it has them.

    >>> replace_batch_norm(nn.Sequential(nn.BatchNorm2d(48)))[0].num_groups
    24
    """
    groups = arguments.count("groups", groups)
    places = [
        (path, layer)
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, _BatchNorm)
    ]
    # Build them all first, so that a refusal leaves the model as it was. Shared layers stay shared.
    replacements = {layer: _group_norm(path, layer, groups) for path, layer in places}
    for path, layer in places:
        if not path:
            return replacements[layer]
        model.set_submodule(path, replacements[layer])
    return model


def _group_norm(path: str, layer: _BatchNorm, groups: int) -> nn.GroupNorm:
    name = f"{path or 'The model'} ({type(layer).__name__})"
    if type(layer).forward not in _PLAIN_FORWARDS:
        raise InvalidArgument(f"{name} has its own forward method. Replace this layer yourself.")
    channels = layer.num_features
    if channels == 0:
        raise InvalidArgument(f"{name} is not initialised. Run the model on made-up input first.")
    if not isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
        groups = min(groups, max(1, channels // 8))
    groups = next(count for count in range(groups, 0, -1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine, device=torch.device("meta"))
    norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)

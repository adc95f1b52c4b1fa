"""Swapping BatchNorm, which mixes records, for layers that do not."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from eachgrad import arguments, internals
from eachgrad.errors import InvalidArgument
from eachgrad.internals import BatchNormBase

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_PLAIN_FORWARDS = {kind.forward for kind in _PLAIN}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_Norm = TypeVar("_Norm", bound=nn.Module)
Replace = Callable[
    [str, BatchNormBase], nn.Module
]  # Takes a layer's name for errors, and the layer.


def replace_batch_norm(
    model: nn.Module, groups: int = 32, *, keep_statistics: bool | None = None
) -> nn.Module:
    """Replace every BatchNorm layer by one that treats each record alone, in place.

    Each layer keeps its scale and bias, the same parameter objects, and the dropout and activation
    that timm's ``BatchNormAct2d`` applies after them. It returns the model.

    >>> replace_batch_norm(nn.Sequential(nn.BatchNorm2d(48)))[0].num_groups
    24

    Args:
        groups: A GroupNorm gets as many groups as divide its channels, up to this. BatchNorm1d
            may see no positions at all, so its groups keep at least eight channels, if it has them.
        keep_statistics: With True, each layer stays in eval mode for good, so a pretrained model
            computes what it did. Its statistics must come from public data. Otherwise it becomes a
            GroupNorm, and outputs change; for a pretrained model, False says that you mean it.
    """
    groups = arguments.count("groups", groups)

    def replace(name: str, layer: BatchNormBase) -> nn.Module:
        return _frozen(name, layer) if keep_statistics else _group_norm(name, layer, groups)

    return replace_layers(model, replace, warns=keep_statistics is None)


def replace_layers(model: nn.Module, replace: Replace, warns: bool) -> nn.Module:
    places = [
        (path, layer)
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, BatchNormBase)
    ]
    # Build them all first, so that a refusal leaves the model as it was. Shared layers stay shared.
    new = {x: replace(f"{path or 'The model'} ({type(x).__name__})", x) for path, x in places}
    if warns and any(new[layer] is not layer and _has_learnt(layer) for layer in new):
        warnings.warn(
            "This model's BatchNorm layers have learnt statistics, and its other weights expect "
            "them. Without them it loses much of its accuracy until it is trained again. To keep "
            "the layers in eval mode instead, use eachgrad.privacy.replace_batch_norm(model, "
            "keep_statistics=True).",
            stacklevel=3,
        )
    for path, layer in places:
        if not path:
            return new[layer]
        model.set_submodule(path, new[layer])
    return model


def _has_learnt(layer: BatchNormBase) -> bool:
    mean = layer.running_mean
    return mean is not None and not mean.is_meta and bool(mean.any())


class GroupNormThen(nn.GroupNorm):
    """GroupNorm, and then its child layers."""

    def forward(self, input: Tensor) -> Tensor:
        return _through_children(self, super().forward(input))


class FrozenBatchNorm(BatchNormBase):
    """BatchNorm that ``train()`` leaves in eval mode, and then its child layers."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.training = False
        return self

    def forward(self, input: Tensor) -> Tensor:
        return _through_children(self, super().forward(input))


def _through_children(layer: nn.Module, x: Tensor) -> Tensor:
    for child in layer.children():
        x = child(x)
    return x


def _group_norm(name: str, layer: BatchNormBase, groups: int) -> nn.Module:
    channels = layer.num_features
    if not isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
        groups = min(groups, max(1, channels // 8))
    groups = next(count for count in range(groups, 0, -1) if channels % count == 0)
    return group_norm_like(name, layer, groups)


def group_norm_like(name: str, layer: BatchNormBase, groups: int) -> nn.GroupNorm:
    after = _layers_after(name, layer)
    kind = GroupNormThen if after else nn.GroupNorm
    norm = kind(groups, layer.num_features, layer.eps, layer.affine, device=torch.device("meta"))
    return _filled(norm, layer, ("weight", "bias"), after)


def _frozen(name: str, layer: BatchNormBase) -> FrozenBatchNorm:
    if layer.running_mean is None:
        raise InvalidArgument(f"{name} has no statistics to keep. Use keep_statistics=False.")
    return _frozen_with(layer, _layers_after(name, layer))


def _frozen_with(layer: BatchNormBase, after: dict[str, nn.Module]) -> FrozenBatchNorm:
    norm = FrozenBatchNorm(layer.num_features, layer.eps, affine=layer.affine, device="meta")
    return _filled(norm, layer, ("weight", "bias", *_STATISTICS), after)


def _filled(
    norm: _Norm, layer: BatchNormBase, names: tuple[str, ...], after: dict[str, nn.Module]
) -> _Norm:
    norm.train(layer.training)
    for name, part in ({name: getattr(layer, name) for name in names} | after).items():
        setattr(norm, name, part)
    return norm


def _layers_after(name: str, layer: BatchNormBase) -> dict[str, nn.Module]:
    """A subclass's own forward may apply its children after the normalisation, and do no more."""
    if layer.num_features == 0:
        raise InvalidArgument(f"{name} is not initialised. Run the model on made-up input first.")
    if type(layer).forward in _PLAIN_FORWARDS:
        return {}
    trial, order = copy.deepcopy(layer).to("cpu", torch.float32).eval(), []
    for key, child in trial.named_children():
        child.register_forward_hook(lambda *_, key=key: order.append(key))
    rank = 1 if isinstance(layer, nn.BatchNorm1d) else 3 if isinstance(layer, nn.BatchNorm3d) else 2
    shape = 2, layer.num_features, *[3] * rank
    x = 8 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with torch.no_grad(), suppress(Exception):  # It may need other arguments.
        theirs, used = trial(x.clone()), list(order)
        ours = _frozen_with(trial, {key: getattr(trial, key) for key in used})
        is_whole = ours.state_dict().keys() == trial.state_dict().keys()
        uses_each_once = sorted(used) == sorted(internals.own_children(trial))
        if is_whole and uses_each_once and torch.allclose(ours(x), theirs):
            return {key: getattr(layer, key) for key in used}
    raise InvalidArgument(
        f"{name} has its own forward method, which does more than apply its child layers after "
        "the normalisation. Replace this layer yourself."
    )

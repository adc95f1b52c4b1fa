"""Put `eachgrad.nn.GroupNorm` into an existing model.

An activation is fused by the container that calls both layers, each time that it runs, and not by
changing the layers. So a layer that is also called alone, shared, or hooked later still does what
it did.
"""

from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.nn._group_norm import Activation, GroupNorm, group_norm

_Model = TypeVar("_Model", bound=nn.Module)

_FUSABLE: dict[type, Activation] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def replace_group_norm(model: _Model, *, fuse: bool = True) -> _Model:
    """Turn every `torch.nn.GroupNorm` into an `eachgrad.nn.GroupNorm`, in place. Return the model.

    Parameters, names, hooks and sharing are kept, so optimisers and checkpoints stay valid.
    Subclasses of GroupNorm are left alone. With ``fuse``, a `torch.nn.Sequential` runs a GroupNorm
    and the ReLU or SiLU right after it as one operation, unless either has hooks.

    >>> model = replace_group_norm(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()))
    >>> type(model[0]) is GroupNorm
    True
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgument(
            f"replace_group_norm takes a torch.nn.Module, not {type(model).__name__}."
        )
    for module in model.modules():
        if type(module) is nn.GroupNorm:
            module.__dict__["activation"] = None
            module.__class__ = GroupNorm
    for module in model.modules():
        if fuse and _is_plain_sequence(module):
            layers = list(internals.own_children(module).values())
            if any(map(_fusable_activation, layers, layers[1:])):
                original: type = type(module)
                module.__class__ = _fusing(original)
    return model


class FusingSequential(nn.Sequential):
    """A Sequential that runs GroupNorm and the activation after it as one operation."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            for layer in self:
                input = layer(input)
            return input
        return _run_fused(list(self), input)

    def __reduce_ex__(self, protocol: Any) -> Any:
        original = type(self).__bases__[-1]
        return _new_fusing, (original,), self.__getstate__()  # type: ignore[no-untyped-call]


def _run_fused(layers: list[Any], x: Tensor) -> Tensor:
    index = 0
    while index < len(layers):
        layer = layers[index]
        following = layers[index + 1] if index + 1 < len(layers) else None
        activation = _fusable_activation(layer, following)
        if activation and not (_is_watched(layer) or _is_watched(following)):
            settings = layer.num_groups, layer.weight, layer.bias, layer.eps
            x, index = group_norm(x, *settings, activation=activation), index + 2
        else:
            x, index = layer(x), index + 1
    return x


def _fusable_activation(first: object, second: object) -> Activation:
    is_bare_norm = type(first) is GroupNorm and first.activation is None
    return _FUSABLE.get(type(second)) if is_bare_norm else None


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_watched(module: Any) -> bool:
    """Whether skipping this module's call would skip somebody's code."""
    return "forward" in vars(module) or internals.has_hooks(module)


@cache
def _fusing(original: type) -> type:
    """A subclass of Sequential keeps its name and its own methods."""
    if original is nn.Sequential:
        return FusingSequential
    return type(original.__name__, (FusingSequential, original), {"__module__": __name__})


def _new_fusing(original: type) -> object:
    return object.__new__(_fusing(original))

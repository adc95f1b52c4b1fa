"""A module as a function of its parameters, for ``torch.func``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["make_functional"]


def make_functional(
    mod: nn.Module, disable_autograd_tracking: bool = False
) -> tuple[Callable[..., Any], tuple[Tensor, ...]]:
    """Return ``function(parameters, *inputs)``, and the module's parameters in that order."""
    named: dict[str, Tensor] = dict(mod.named_parameters())

    def function(parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(named, parameters, strict=True))
        return torch.func.functional_call(mod, given, args, kwargs)

    return function, tuple(p.detach() if disable_autograd_tracking else p for p in named.values())

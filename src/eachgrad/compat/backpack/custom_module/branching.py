"""Branches that share an input, and their sum."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.errors import InvalidArgument

__all__ = ["Parallel", "SumModule"]


class _Branch(nn.ModuleDict):
    def forward(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(branch(x) for branch in self.values())


class SumModule(nn.Module):
    """Adds its inputs, which have one shape."""

    def forward(self, *terms: Tensor) -> Tensor:
        shapes = [getattr(term, "shape", None) for term in terms]
        if len(set(shapes)) != 1 or shapes[0] is None:
            raise InvalidArgument(f"SumModule got the shapes {shapes}. Give tensors of one shape.")
        return reduce(torch.add, terms)


class Parallel(nn.Module):
    """Gives its input to each module, listed or in a mapping, and merges the results by a sum."""

    def __init__(self, *args: Any, merge_module: nn.Module | None = None) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], Mapping)
        self.branch = _Branch(args[0] if named else {str(k): part for k, part in enumerate(args)})
        self.merge = SumModule() if merge_module is None else merge_module

    def forward(self, x: Tensor) -> Any:
        return self.merge(*self.branch(x))

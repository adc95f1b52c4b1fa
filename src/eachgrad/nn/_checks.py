"""Argument checks that the layers share."""

import math
from numbers import Real

from torch import Tensor

from eachgrad.arguments import is_integer
from eachgrad.errors import InvalidArgument


def check_counts(place: str, **counts: object) -> None:
    for name, count in counts.items():
        if not is_integer(count) or count < 1:
            raise InvalidArgument(
                f"{place}: {name} must be an integer of 1 or more, not {count!r}."
            )


def check_eps(place: str, eps: float) -> None:
    if not isinstance(eps, float | Real) or not 0 <= eps < math.inf:
        raise InvalidArgument(f"{place}: eps must be a finite number of 0 or more, not {eps!r}.")


def check_floating(place: str, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(f"{place}: {name} must be a tensor, not {type(tensor).__name__}.")
        if not tensor.is_floating_point():
            raise InvalidArgument(
                f"{place}: {name} must be floating-point, not {tensor.dtype}. Use {name}.float()."
            )

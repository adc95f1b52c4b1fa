"""The base classes of second-order extensions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.arguments import count
from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack._samples import reached
from eachgrad.compat.backpack.extensions._pulls import SquareRoot
from eachgrad.compat.backpack.extensions.backprop_extension import (
    Arriving,
    BackpropExtension,
    Values,
    ready,
)
from eachgrad.errors import EachgradError
from eachgrad.internals import tree_map

__all__ = ["SecondOrderBackpropExtension"]


class SecondOrderBackpropExtension(BackpropExtension):
    _built_in = (
        *(nn.MSELoss, nn.CrossEntropyLoss, nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d),
        *(nn.ZeroPad2d, nn.Dropout, nn.Flatten, nn.ReLU, nn.Sigmoid, nn.Tanh),
    )
    _mc_samples: int | None = None

    def expects_backpropagation_quantities(self) -> bool:
        return True

    def get_num_mc_samples(self) -> int | None:
        return self._mc_samples

    def _sample(self, mc_samples: int) -> None:
        self._mc_samples = count("mc_samples", mc_samples)

    def _run(self, backward: Backward) -> Values:
        values = super()._run(backward)
        if not backward.create_graph:
            return values
        parameters = list(backward.parameters.values())
        return ready({name: _sealed(value(), parameters) for name, value in values.items()})

    def _roots(
        self, backward: Backward, losses: Sequence[Loss], every_column: bool = False
    ) -> tuple[list[SquareRoot], Arriving]:
        roots = [
            SquareRoot(self, backward, loss, self._mc_samples, every_column=every_column)
            for loss in losses
        ]
        return roots, lambda call: torch.cat(
            [r.arriving[call] for r in roots if call in r.arriving]
        )


class _Sealed(torch.autograd.Function):
    """A value that depends on the parameters, and says so when asked how."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *parameters: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise EachgradError(
            "A second-order quantity of backpack cannot be differentiated. Detach it, or use "
            "hessianfree's products with detach=False."
        )


def _sealed(quantity: Any, parameters: Sequence[Tensor]) -> Any:
    """Without a graph, a loss that used it would silently lack its gradient."""
    if callable(quantity):
        return lambda mat: _sealed(quantity(mat), parameters)
    if not isinstance(quantity, (Tensor, list)):
        return quantity
    seal: Any = _Sealed.apply
    with torch.enable_grad():
        return tree_map(
            lambda value: value if value.requires_grad else seal(value, *parameters),
            quantity,
        )


def parameters_below(backward: Backward, losses: Sequence[Loss]) -> dict[str, Tensor]:
    names = reached([loss.jacobian for loss in losses])
    return {name: parameter for name, parameter in backward.parameters.items() if name in names}

"""The base classes of second-order extensions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack._pulls import SquareRoot
from eachgrad.compat.backpack._samples import reached
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, BackpropExtension
from eachgrad.curvature.columns import check_count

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
        self._mc_samples = check_count("mc_samples", mc_samples)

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


def parameters_below(backward: Backward, losses: Sequence[Loss]) -> dict[str, Tensor]:
    names = reached([loss.jacobian for loss in losses])
    return {name: parameter for name, parameter in backward.parameters.items() if name in names}

"""The gradient of a person who takes several passes. It is added up, and then clipped once."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from eachgrad.gradients.result import accumulate, exact_arithmetic
from eachgrad.internals import local_part
from eachgrad.kernels import dense
from eachgrad.privacy.mechanism import Clipper
from eachgrad.privacy.processes import Tensors


@dataclass
class PartialGradient:
    sums: Tensors
    loss: Tensor  # [1]

    def add(self, other: "PartialGradient") -> None:
        accumulate(self.sums, other.sums)
        self.loss = self.loss + other.loss

    def clipped(
        self, clipper: Clipper, whole: Callable[[Tensor], Tensor]
    ) -> tuple[Tensors, Tensor, Tensor]:
        """The gradient, clipped in place, the loss and the norm. ``whole`` joins shards."""
        with exact_arithmetic(self.loss.device):
            layers = {
                name: dense.squared_norms([whole(grad)[None]], [None])[0]
                .sqrt()
                .to(self.loss.device)
                for name, grad in self.sums.items()
            }
            weights, norms = clipper.weights_by_layer(layers)
            for name, grad in self.sums.items():
                part = local_part(grad)
                # A gradient that is not finite has weight zero, and 0 × inf is NaN.
                part.mul_(weights[name][0].to(part.device)).nan_to_num_(0)
        return self.sums, self.loss, norms

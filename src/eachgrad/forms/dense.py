"""Per-sample gradients written out, for parameters no larger than a sample's activations."""

from dataclasses import dataclass

from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, flat, squared_lengths
from eachgrad.kernels.masking import masked


@dataclass(frozen=True)
class Dense(Form):
    """``G[n] = grads[n]``."""

    grads: Tensor  # [samples, *shape]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.grads.shape[1:])

    def tensors(self) -> list[Tensor]:
        return [self.grads]

    def map(self, change: PerSampleMap) -> Form:
        return Dense(change(self.grads))

    def dense(self) -> Tensor:
        return self.grads

    def scaled(self, factor: float) -> Form:
        return Dense(self.grads * factor)

    def describe(self) -> tuple[str, str]:
        return "dense", "sum of squares"

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        return squared_lengths(masked(self.grads, keep))

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        if weights is None:
            return self.grads.sum(0)
        return (weights @ flat(self.grads)).view(self.shape)

    def variance(self) -> Tensor:
        return (self.grads - self.grads.mean(0)).square_().mean(0)

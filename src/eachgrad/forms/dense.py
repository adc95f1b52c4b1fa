"""Per-sample gradients written out, for parameters no larger than a sample's activations."""

from dataclasses import dataclass

from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.kernels import dense
from eachgrad.precision import widened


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
        return widened(self.grads)

    def scaled(self, factor: float) -> Form:
        return Dense(self.dense() * factor)

    def describe(self) -> tuple[str, str]:
        return "dense", dense.describe(self.grads)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        return dense.squared_norms([self.grads], [keep])[0]

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        if weights is None:
            return self.grads.sum(0, dtype=self.dtype)
        return dense.weighted_sums([self.grads], [weights])[0]

    def variance(self) -> Tensor:
        grads = self.dense()
        centred = grads - grads.mean(0)
        return centred.sub_(centred.mean(0)).square_().mean(0)  # The first mean was rounded.

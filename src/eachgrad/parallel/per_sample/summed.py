"""The per-sample gradients of a whole tensor that each rank has used in its own way."""

from dataclasses import dataclass

from torch import Tensor

from eachgrad.forms import Form
from eachgrad.forms.base import PerSampleMap
from eachgrad.parallel.ranks import Ranks


@dataclass(frozen=True)
class Summed(Form):
    """``G[n] = Σ own[n]`` over the ranks.

    What is linear in G is worked out locally and then summed. Norms are not, so they all-reduce
    the dense gradients, a bounded run of samples at a time.
    """

    own: Form
    ranks: Ranks

    @property
    def shape(self) -> tuple[int, ...]:
        return self.own.shape

    def tensors(self) -> list[Tensor]:
        return self.own.tensors()

    def map(self, change: PerSampleMap) -> Form:
        return Summed(self.own.map(change), self.ranks)

    def dense(self) -> Tensor:
        return self.ranks.combined(self.own.dense())

    def scaled(self, factor: float) -> Form:
        return Summed(self.own.scaled(factor), self.ranks)

    def describe(self) -> tuple[str, str]:
        return f"{self.own.describe()[0]}, summed over ranks", "all-reduced dense chunks"

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return self.ranks.combined(self.own.weighted_sum(weights))

    def dot(self, direction: Tensor) -> Tensor:
        return self.ranks.combined(self.own.dot(direction))

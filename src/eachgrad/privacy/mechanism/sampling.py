"""Which records each step takes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class PoissonSampler:
    """Takes each of ``size`` records independently, with probability ``rate``.

    With several ``groups``, step t takes only records of group ``t mod groups``.
    """

    size: int
    rate: float
    groups: int = 1

    @property
    def expected(self) -> float:
        return self.size * self.rate / self.groups

    def grouping(self, stream: Stream) -> Tensor | None:
        """Each record's group, drawn on its own: in an equal split, one record moves others.

        ε holds for a record in any group, so it would hold if these were known.
        """
        if self.groups == 1:
            return None
        return torch.from_numpy((stream.words(self.size) % self.groups).astype(np.int16))

    def draw(self, stream: Stream, grouping: Tensor | None = None, step: int = 0) -> Tensor:
        drawn = stream.poisson_sample(self.size, self.rate)
        return drawn if grouping is None else drawn[grouping[drawn] == step % self.groups]

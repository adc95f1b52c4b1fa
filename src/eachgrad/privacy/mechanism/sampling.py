"""Which records each step takes, and what the accountant is told of that."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class Sampler(ABC):
    """Splits ``size`` records into ``groups``. A step takes a share ``rate`` of one, on average.

    A round has one step for each group, and is what the accountant counts.
    """

    size: int
    rate: float
    groups: int = 1

    def __init_subclass__(cls) -> None:
        draws, charges = (
            next(n for n, base in enumerate(cls.__mro__) if vars(base).keys() & names)
            for names in ({"draw", "grouping"}, {"charged_as"})
        )
        if draws < charges:
            raise TypeError(
                f"{cls.__name__} draws batches in its own way, so the ε that it inherits would not "
                "hold. Give it a charged_as method of its own."
            )

    @abstractmethod
    def draw(self, stream: Stream, grouping: Tensor | None = None, step: int = 0) -> Tensor:
        """One batch's indices, without repeats. All its randomness comes from ``stream``."""

    @abstractmethod
    def charged_as(self, multiplier: float) -> tuple[float, float]:
        """The noise multiplier and rate of a Poisson-sampled step that reveals as much as a round.

        It may reveal more. No other kind of step can be accounted for.
        """

    def event(self, multiplier: float, steps: int) -> Phase:
        return Phase(*self.charged_as(multiplier), -(-steps // self.groups))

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


class PoissonSampler(Sampler):
    """Step t takes each record of group ``t mod groups`` independently, with chance ``rate``."""

    def draw(self, stream: Stream, grouping: Tensor | None = None, step: int = 0) -> Tensor:
        drawn = stream.poisson_sample(self.size, self.rate)
        return drawn if grouping is None else drawn[grouping[drawn] == step % self.groups]

    def charged_as(self, multiplier: float) -> tuple[float, float]:
        return multiplier, self.rate


def sampler_for(size: int, batch_size: int, bands: int) -> Sampler:
    """The trainer's sampler. The noise is calibrated by the same one."""
    return PoissonSampler(size, bands * batch_size / size, bands)

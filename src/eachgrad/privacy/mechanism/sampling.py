"""Which records each step takes."""

from dataclasses import dataclass

from torch import Tensor

from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class PoissonSampler:
    """Takes each of ``size`` records independently, with probability ``rate``."""

    size: int
    rate: float

    def draw(self, stream: Stream) -> Tensor:
        return stream.poisson_sample(self.size, self.rate)

"""The mechanism that ε describes: who is sampled, how each is bounded, and what noise is added."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.mechanism.clipping import Clipper
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.mechanism.noise import GaussianNoise
from eachgrad.privacy.mechanism.sampling import PoissonSampler
from eachgrad.privacy.mechanism.sparsity import Sparsifier
from eachgrad.privacy.mechanism.whitening import Whitening

__all__ = ["Clipper", "GaussianNoise", "Mechanism", "PoissonSampler", "Sparsifier", "Whitening"]


@dataclass(frozen=True)
class Mechanism:
    """The parts that act are the ones that are accounted for, so the two cannot disagree."""

    sampler: PoissonSampler
    clipper: Clipper
    noise: GaussianNoise
    divisor: float  # A constant, such as the expected batch: the number drawn is secret.
    sparsifier: Sparsifier = Sparsifier()  # noqa: RUF009 (it is frozen)
    whitening: Whitening | None = None

    def event(self, steps: int) -> Phase:
        """What the accountant is told of this many steps."""
        return Phase(self.noise.multiplier, self.sampler.rate, steps)

    def noised(
        self,
        sums: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        stream: Stream,
        keep: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """The gradients that may be released, from a step's clipped sums."""
        return self.noise.added(sums, parameters, stream, self.clipper.bound, self.divisor, keep)

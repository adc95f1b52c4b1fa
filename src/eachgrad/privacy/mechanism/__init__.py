"""The mechanism that ε describes: who is sampled, how each is bounded, and what noise is added."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.mechanism.clipping import Adaptation, Clipper
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.mechanism.noise import GaussianNoise, PastNoise, noisy_mean
from eachgrad.privacy.mechanism.sampling import PoissonSampler, Sampler
from eachgrad.privacy.mechanism.sparsity import Sparsifier
from eachgrad.privacy.mechanism.tally import Released, Tally
from eachgrad.privacy.mechanism.whitening import Whitening

__all__ = [
    "Adaptation",
    "Clipper",
    "GaussianNoise",
    "Mechanism",
    "PoissonSampler",
    "Sampler",
    "Sparsifier",
    "Whitening",
]


@dataclass(frozen=True)
class Mechanism:
    """The parts that act are the ones that are accounted for, so the two cannot disagree."""

    sampler: Sampler
    clipper: Clipper
    noise: GaussianNoise
    divisor: float  # A constant, such as the expected batch: the number drawn is secret.
    sparsifier: Sparsifier = Sparsifier()  # noqa: RUF009 (it is frozen)
    whitening: Whitening | None = None
    logs: bool = False
    tally: Tally = field(init=False)

    def __post_init__(self) -> None:
        noise, sampler = self.noise, self.sampler
        arguments.instance("sampler", sampler, Sampler)
        if noise.bands != sampler.groups or math.hypot(*noise.coefficients) > 1 + 1e-12:
            raise InvalidArgument(
                "Banded noise can be accounted for only with one group of records for each band, "
                "and coefficients of norm 1. Use PrivateTrainer's bands argument."
            )
        tally = Tally.create(noise.multiplier, sampler.expected, self.clipper.adaptation, self.logs)
        object.__setattr__(self, "tally", tally)

    def event(self, steps: int) -> Phase:
        """What the accountant is told of this many steps: one Gaussian for each round of bands."""
        return self.sampler.event(self.noise.multiplier, steps)

    def noised(
        self,
        sums: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        stream: Stream,
        keep: Mapping[str, Tensor],
        past: PastNoise | None = None,
    ) -> dict[str, Tensor]:
        """The gradients that may be released, from a step's clipped sums."""
        deviation, divisor = self.tally.gradients * self.clipper.bound, self.divisor
        return noisy_mean(
            sums, parameters, stream, deviation=deviation, divisor=divisor, keep=keep, past=past
        )

    def adapted(self, released: Released) -> "Mechanism":
        """The next step's."""
        if (adaptation := self.clipper.adaptation) is None:
            return self
        return self.bounded_by(adaptation.next_bound(self.clipper.bound, released.unclipped))

    def bounded_by(self, bound: float) -> "Mechanism":
        return replace(self, clipper=self.clipper.scaled_to(bound))

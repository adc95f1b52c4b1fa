"""What a step releases beside its gradient: how many records were clipped, and their losses.

Gaussian releases of one batch, with noise multipliers σ_k, are together one Gaussian release with
the multiplier ``(Σ σ_k⁻²)^−½``. So the gradients take more noise, and the step is charged as usual.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.mechanism.clipping import Adaptation
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.mechanism.noise import noisy_mean

# Shares of σ⁻². The log's two add 1.96% to the gradients' noise.
_LOG_COUNT, _LOG_LOSSES, _MOST_FOR_ADAPTING = 0.008, 0.03, 0.05
_POWERS = [2.0**power for power in range(-20, 25)]
LEVELS = (*(-level for level in reversed(_POWERS)), 0.0, *_POWERS)
"""A record's loss is split between the two levels around it, so it needs no guessed bound."""


class Released(NamedTuple):
    """All is divided by the expected batch."""

    unclipped: float
    losses: Tensor | None  # The share of records at each level.
    deviation: float  # Of the noise in each of those.


@dataclass(frozen=True)
class Tally:
    """How one step's noise multiplier is shared out. A deviation of None means no release."""

    gradients: float  # Their multiplier.
    count: float | None  # One record moves the count by ½,
    losses: float | None  # and the levels by a vector of norm 1 at most.

    @classmethod
    def create(
        cls, multiplier: float, expected: float, adaptation: Adaptation | None, logs: bool
    ) -> Self:
        counts = [multiplier / 2 / math.sqrt(_LOG_COUNT)] if logs else []
        if adaptation is not None:
            usual = max(expected / 20, multiplier / 2 / math.sqrt(_MOST_FOR_ADAPTING))
            given = adaptation.deviation
            counts.append(given if given is not None else usual if multiplier else 0.0)
        count = min(counts, default=None)
        losses = multiplier / math.sqrt(_LOG_LOSSES) if logs else None
        if count is None or not multiplier:
            return cls(multiplier, count, losses)
        left = 1 - (multiplier / (2 * count)) ** 2 - logs * _LOG_LOSSES if count else 0
        if left <= 0:
            raise InvalidArgument(
                f"Noise of deviation {count:g} on the count of clipped records would by itself "
                f"spend all that noise_multiplier={multiplier:g} allows. Use over half of that."
            )
        return cls(multiplier / math.sqrt(left), count, losses)

    def of(self, losses: Tensor, norms: Tensor, bound: float) -> Tensor:
        """These records' count, and then their levels. What is not finite adds nothing."""
        count = ((norms <= bound).float() - 0.5).where(norms.isfinite(), 0).sum(0, keepdim=True)
        if self.losses is None:
            return count
        return torch.cat([count, _at_levels(losses.as_subclass(Tensor).to(count.device))])

    def released(self, totals: Tensor, stream: Stream, expected: float) -> Released:
        assert self.count is not None

        def noised(values: Tensor, deviation: float) -> Tensor:
            given = {"": values.double()}
            return noisy_mean(given, given, stream, deviation=deviation, divisor=expected)[""]

        count, levels = totals[:1], totals[1:]
        unclipped = float(noised(count, self.count)) + 0.5
        if self.losses is None:
            return Released(unclipped, None, 0.0)
        return Released(unclipped, noised(levels, self.losses), self.losses / expected)

    def zeros(self) -> Tensor:
        return torch.zeros(
            1 + len(LEVELS) * (self.losses is not None), dtype=torch.float32, device="cpu"
        )


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


def _at_levels(losses: Tensor) -> Tensor:
    levels, is_finite = _levels(losses.device), losses.isfinite()
    values = losses.float().nan_to_num(0).clamp(LEVELS[0], LEVELS[-1])
    above = torch.bucketize(values, levels).clamp(min=1)
    upper = ((values - levels[above - 1]) / (levels[above] - levels[above - 1])).clamp(0, 1)
    totals = torch.zeros_like(levels).index_add_(0, above, upper * is_finite)
    return totals.index_add_(0, above - 1, (1 - upper) * is_finite)

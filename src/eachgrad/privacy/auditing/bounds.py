"""From canaries' scores to lower bounds on ε, after Nasr et al. (2023).

A threshold on the score is a test of whether a record was in the run. Privacy limits such a test's
true positives by its false ones, so confidence limits on the two rates give a bound.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np

from eachgrad.privacy import dependencies
from eachgrad.privacy.accounting import Phase, composed_epsilon, composition
from eachgrad.privacy.accounting.composition import Floats

_THRESHOLD_RATIO = 4  # Each threshold has a quarter of the last one's false positives.
_LARGEST_EPSILON = 100.0  # The search for less noise ends beyond this.
_GRID_POINTS = 2**12  # For one step's privacy losses.
_BISECTIONS = 8  # They find the noise to 0.3%.


@dataclass(frozen=True)
class Rates:
    """For several tests at once, limits that all hold with the stated confidence."""

    least_true: Floats
    most_false: Floats

    @classmethod
    def of(cls, planted: Floats, absent: Floats, confidence: float) -> Self:
        """The limits are exact (Clopper and Pearson) if the scores are independent.

        Each threshold is an absent canary's score, at a rank that is fixed beforehand. So the tail
        above it has a beta distribution, and the planted canaries' count above it is binomial.
        """
        quantile = dependencies.module("scipy.special").betaincinv
        count = max(1, int(math.log(len(absent), _THRESHOLD_RATIO)))
        ranks = np.maximum(1, len(absent) // (2 * _THRESHOLD_RATIO ** np.arange(count)))
        thresholds = np.sort(absent)[-ranks]
        hits = len(planted) - np.searchsorted(np.sort(planted), thresholds, side="right")
        risk = (1 - confidence) / (2 * count)
        least_true = quantile(np.maximum(hits, 1), len(planted) - hits + 1, risk) * (hits > 0)
        return cls(least_true, quantile(ranks, len(absent) - ranks + 1, 1 - risk))

    def epsilon(self, delta: float) -> float:
        """The least ε that allows these rates: true ≤ exp(ε) × false + δ."""
        return math.log(max(1.0, ((self.least_true - delta) / self.most_false).max()))

    def fitted_epsilon(self, phases: Sequence[Phase], delta: float) -> float:
        """The ε of these steps at the least noise that the rates rule out, or 0 if there is none.

        It passes the ε of the steps as given only if the rates rule those out.
        """

        def scaled(power: float) -> tuple[Phase, ...]:
            return tuple(p._replace(noise_multiplier=p.noise_multiplier * 2**power) for p in phases)

        def spent(power: float) -> float:
            # Both are a little high, and the first is far too high where it falls back on Rényi DP.
            steps = scaled(power)
            return min(composed_epsilon(steps, delta), float(_accountant(steps).get_epsilon(delta)))

        @cache
        def is_ruled_out(power: float) -> bool:
            return self._exceeds(scaled(power))

        if not self.epsilon(0):
            return 0.0
        low = high = 0.0
        while not is_ruled_out(high):
            if spent(high) < delta:
                return 0.0
            low, high = high, high + 1
        while is_ruled_out(low):
            if (epsilon := spent(low)) > _LARGEST_EPSILON and low:
                return epsilon
            low, high = low - 1, low
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if is_ruled_out(middle) else (middle, high)
        return spent(high)

    def _exceeds(self, phases: tuple[Phase, ...]) -> bool:
        """Whether some test does better than the steps allow, at any ε and its δ."""
        epsilons = np.linspace(0, self.epsilon(0), 200)
        deltas = _accountant(phases).get_delta(epsilons)
        allowed = np.exp(epsilons) * self.most_false[:, None] + deltas
        return bool((self.least_true[:, None] > allowed).any())


@lru_cache(maxsize=32)
def _accountant(phases: tuple[Phase, ...]) -> Any:
    """Its grid of privacy losses overstates δ a little, which can only lower the bound."""
    span = max(composition.loss_span(noise, rate) for noise, rate, _ in phases)
    pld = dependencies.module(dependencies.ACCOUNTING).pld
    accountant = pld.PLDAccountant(value_discretization_interval=span / _GRID_POINTS)
    for phase in phases:
        accountant.compose(phase.event())
    return accountant

"""Adding up, over a run, the evidence that each canary took part."""

import math
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from eachgrad.privacy.auditing.canaries import CanaryReading
from eachgrad.privacy.mechanism import GaussianNoise


class Scores:
    """The log likelihood ratio of being sampled at ``rate`` over being absent, step by step.

    Any score gives a valid bound, and this one a tight one. Correlated noise is first made
    independent by its coefficients, which spread each step's gradient over the next ones.
    """

    def __init__(self, noise: GaussianNoise, rate: float) -> None:
        self._variance, self._rate, self._coefficients = (
            noise.multiplier**2,
            rate,
            noise.coefficients,
        )
        self._matches: deque[Tensor] = deque(maxlen=noise.bands)  # The latest first.
        self._waiting: deque[tuple[Tensor, Tensor]] = deque()  # For the steps that they spread to.
        self._total = torch.zeros((), dtype=torch.float64)

    def add(self, reading: CanaryReading) -> None:
        self._matches.appendleft(reading.match)
        self._waiting.append((self._filtered(self._matches), reading.energy))
        self._total = self._total.where(~reading.is_exposed, math.inf)
        if len(self._waiting) == len(self._coefficients):
            self._score_oldest()

    def total(self) -> Tensor:
        while self._waiting:
            self._score_oldest()
        return self._total

    def _score_oldest(self) -> None:
        match = self._filtered(values for values, _ in self._waiting)
        seen = sum(c**2 for c in self._coefficients[: len(self._waiting)])
        _, energy = self._waiting.popleft()
        if_sampled = (match - seen * energy / 2) / self._variance + math.log(self._rate)
        if_not = torch.tensor(-self._rate, dtype=torch.float64).log1p()
        self._total = self._total + torch.logaddexp(if_sampled, if_not)

    def _filtered(self, values: Iterable[Tensor]) -> Tensor:
        terms = (c * value for c, value in zip(self._coefficients, values, strict=False))
        return sum(terms, next(terms))

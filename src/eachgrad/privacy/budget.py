"""The length and the noise of a private run, fixed before its first step."""

import math
import warnings
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from eachgrad.errors import InvalidArgument
from eachgrad.privacy import arguments
from eachgrad.privacy.accounting import epsilon_for, noise_for


def warn_of_large_delta(
    delta: float, dataset_size: int, stacklevel: int, unit: str = "records"
) -> None:
    if delta >= 1 / dataset_size:
        warnings.warn(
            f"delta={delta:g} is not below 1 / {dataset_size}, one over the number of {unit}. "
            "Publishing one of them at random would meet such a guarantee. Use a smaller delta.",
            stacklevel=stacklevel,
        )


def _passes(epochs: object) -> Fraction:
    return Fraction(str(arguments.positive("epochs", epochs)))


@dataclass(frozen=True)
class Budget:
    """What ε depends on. Its one sample rate drives both the sampler and the accountant."""

    dataset_size: int
    batch_size: int
    steps: int
    noise_multiplier: float
    delta: float

    @classmethod
    def create(
        cls,
        *,
        dataset_size: int,
        batch_size: int,
        delta: float,
        epochs: float | None,
        steps: int | None,
        epsilon: float | None,
        noise_multiplier: float | None,
        unit: str = "records",
    ) -> Self:
        dataset_size = arguments.count("The dataset's size", dataset_size)
        batch_size = arguments.count("batch_size", batch_size)
        if batch_size > dataset_size:
            raise InvalidArgument(
                f"batch_size is {batch_size}, but the dataset has only {dataset_size} {unit}. "
                "Use a batch_size no larger than that."
            )
        delta = arguments.probability("delta", delta)
        arguments.one_of(epochs=epochs, steps=steps)
        arguments.one_of(epsilon=epsilon, noise_multiplier=noise_multiplier)
        if epochs is not None:
            steps = math.ceil(_passes(epochs) * dataset_size / batch_size)
        steps = arguments.count("steps", steps)
        if epsilon is not None:
            rate = batch_size / dataset_size
            noise_multiplier = noise_for(
                epsilon=epsilon, sample_rate=rate, steps=steps, delta=delta
            )
        noise_multiplier = arguments.not_negative("noise_multiplier", noise_multiplier)
        warn_of_large_delta(delta, dataset_size, stacklevel=4, unit=unit)
        return cls(dataset_size, batch_size, steps, noise_multiplier, delta)

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.dataset_size

    def after(self, epochs: float, done: int) -> int:
        """The step at which ``epochs`` more end. Equal calls do not add up their roundings."""
        length = _passes(epochs) * self.dataset_size / self.batch_size
        so_far = done // length * length
        return math.ceil((so_far if math.ceil(so_far) == done else done) + length)

    def epsilon(self) -> float:
        """What all the steps spend."""
        return epsilon_for(
            noise_multiplier=self.noise_multiplier,
            sample_rate=self.sample_rate,
            steps=self.steps,
            delta=self.delta,
        )

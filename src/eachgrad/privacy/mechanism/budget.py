"""The length and the noise of a private run, fixed before its first step."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self, cast

import torch
from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.kernels.capacity import capacity
from eachgrad.precision import wide_dtype
from eachgrad.privacy.accounting import Phase, calibrate, composed_epsilon
from eachgrad.privacy.mechanism import GaussianNoise, Sampler, sampling
from eachgrad.privacy.mechanism.bands import MOST_BANDS, strategy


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
    """What ε depends on. Its one sampler both draws the batches and says what they cost."""

    dataset_size: int
    batch_size: int
    steps: int
    noise_multiplier: float
    delta: float
    bands: int = 1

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
        bands: int | str = 1,
        most_bands: int = MOST_BANDS,
        previous: Sequence[Phase] = (),
    ) -> Self:
        """``epsilon`` includes what ``previous`` has spent. ``most_bands`` limits "auto"."""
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
        plan = cls(dataset_size, batch_size, steps, 0.0, delta)
        plan = plan if bands == "auto" else plan._with_bands(bands)
        if epsilon is not None:
            epsilon = arguments.positive("epsilon", epsilon)
            plan = plan._calibrated(epsilon, previous)
            plan = plan._best(epsilon, most_bands, previous) if bands == "auto" else plan
        elif bands == "auto":
            raise InvalidArgument(
                'bands="auto" compares runs of equal ε, and each needs another noise_multiplier. '
                "Give epsilon instead, or a number of bands."
            )
        else:
            noise = arguments.not_negative("noise_multiplier", noise_multiplier)
            plan = replace(plan, noise_multiplier=noise)
        warn_of_large_delta(delta, dataset_size, stacklevel=4, unit=unit)
        return plan

    @property
    def _most_bands(self) -> int:
        return min(self.dataset_size // self.batch_size, self.steps, MOST_BANDS)

    def _with_bands(self, bands: object) -> Self:
        count = arguments.count('bands, unless "auto",', bands)
        if count > self._most_bands:
            raise InvalidArgument(
                f"bands is {count}, but each band needs a step, and a batch's worth of records of "
                f"its own, and the limit is {MOST_BANDS}. Use at most {self._most_bands}."
            )
        return replace(self, bands=count)

    def _calibrated(self, epsilon: float, previous: Sequence[Phase]) -> Self:
        if (spent := composed_epsilon(previous, self.delta)) >= epsilon:
            raise InvalidArgument(
                f"The previous runs have spent ε={spent:.4g} at δ={self.delta:g}, which leaves "
                f"nothing of epsilon={epsilon:g}. It is the budget of all runs together: raise it."
            )

        def total(noise: float) -> float:
            return composed_epsilon([*previous, self.sampler.event(noise, self.steps)], self.delta)

        return replace(self, noise_multiplier=calibrate(total, epsilon))

    def _best(self, epsilon: float, most: int, previous: Sequence[Phase]) -> Self:
        """From a plan of one band, double the bands until the error clearly rises again."""
        best = plan = self
        while plan.bands < min(most, self._most_bands) and plan.error < 1.05 * best.error:
            bands = min(2 * plan.bands, most, self._most_bands)
            plan = replace(self, bands=bands)._calibrated(epsilon, previous)
            best = plan if plan.error < best.error else best
        return best

    @property
    def error(self) -> float:
        """The root mean square of the noise's running sums, over the bound."""
        return self.noise_multiplier * math.sqrt(strategy(self.bands, self.steps).error)

    def relative_error(self) -> float:
        """``error``, over that of independent noise at the same ε."""
        if self.bands == 1 or math.isinf(epsilon := self.epsilon()) or not epsilon:
            return 1.0
        return self.error / replace(self, bands=1)._calibrated(epsilon, ()).error

    @property
    def sampler(self) -> Sampler:
        return sampling.sampler_for(self.dataset_size, self.batch_size, self.bands)

    @property
    def noise(self) -> GaussianNoise:
        return GaussianNoise(self.noise_multiplier, strategy(self.bands, self.steps).coefficients)

    @property
    def phase(self) -> Phase:
        return self.sampler.event(self.noise_multiplier, self.steps)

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
        return composed_epsilon([self.phase], self.delta)


def bands_that_fit(parameters: Iterable[Tensor], asked: object, are_sharded: bool) -> int:
    """How many "auto" may take: their past noise gets a quarter of a device. More may be asked."""
    each: Counter[torch.device] = Counter()
    for parameter in parameters:
        size = parameter.numel() * wide_dtype(parameter.dtype).itemsize
        for dim, placement in enumerate(
            getattr(parameter, "placements", ()) if are_sharded else ()
        ):
            size //= 1 if placement.is_replicate() else cast(Any, parameter).device_mesh.size(dim)
        each[parameter.device] += size
    copies = min(capacity(device) / max(size, 1) for device, size in each.items())
    if isinstance(asked, int) and asked - 1 > copies:
        raise InvalidArgument(
            f"bands={asked} keeps {asked - 1} copies of the gradients, and the device has room for "
            f'{int(copies)} at most. Use fewer, or "auto".'
        )
    return 1 + int(min(copies / 4, MOST_BANDS))

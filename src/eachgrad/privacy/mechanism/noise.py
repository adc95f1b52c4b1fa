"""Turning a clipped sum into a gradient that may be released."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from eachgrad.kernels.noise import add_noise
from eachgrad.precision import wide_dtype
from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class GaussianNoise:
    """Independent noise at each step, of deviation ``multiplier`` times the clipping bound."""

    multiplier: float

    def added(
        self,
        sums: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        stream: Stream,
        bound: float,
        divisor: float,
        keep: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        deviation = self.multiplier * bound
        return noisy_mean(sums, parameters, stream, deviation=deviation, divisor=divisor, keep=keep)


def noisy_mean(
    sums: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    stream: Stream,
    *,
    deviation: float,
    divisor: float,
    keep: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Return ``keep × (sum + deviation × N(0, 1)) / divisor`` for each parameter.

    A missing sum is zero. The sums are overwritten. Noise is added in the sum's precision, float32
    or wider, and only then is the result rounded to the parameter's dtype.
    """
    totals = {
        name: sums[name].contiguous() if name in sums else zero_sum(parameter)
        for name, parameter in parameters.items()
    }
    if deviation == 0:
        torch._foreach_div_(list(totals.values()), divisor)
    else:
        keeps = list(map((keep or {}).get, totals))
        add_noise(list(totals.values()), keeps, stream, deviation, 1 / divisor)
    # Fused optimisers read a gradient in its parameter's memory order.
    copies = {
        name: torch.empty_like(parameter)
        for name, parameter in parameters.items()
        if totals[name].dtype != parameter.dtype or not parameter.is_contiguous()
    }
    if copies:
        torch._foreach_copy_(list(copies.values()), [totals[name] for name in copies])
    return totals | copies


def zero_sum(parameter: Tensor) -> Tensor:
    """The clipped sum of no records."""
    return torch.zeros(parameter.shape, dtype=wide_dtype(parameter.dtype), device=parameter.device)

"""Turning a clipped sum into a gradient that may be released."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eachgrad.gradients.result import exact_arithmetic
from eachgrad.kernels.full_precision import full_precision
from eachgrad.kernels.masking import masked
from eachgrad.kernels.noise import add_noise
from eachgrad.precision import wide_dtype
from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class GaussianNoise:
    """Step t adds ``y[t] = (z[t] − Σ c[j] y[t − j]) / c[0]``, for independent z and j from 1.

    z has a deviation of ``multiplier`` times the clipping bound. With one coefficient, y is z.
    """

    multiplier: float
    coefficients: tuple[float, ...] = (1.0,)  # c, of norm 1.

    @property
    def bands(self) -> int:
        return len(self.coefficients)


class PastNoise:
    """The last steps' y for each name, in units of z's deviation. It is as secret as the key."""

    def __init__(self, coefficients: Sequence[float]) -> None:
        self.step = 0
        self._first = coefficients[0]
        self._oldest_first = torch.tensor(coefficients[:0:-1], dtype=torch.float64, device="cpu")
        self._held: dict[str, tuple[int, Tensor]] = {}  # Row k is from a step of k mod the rows.

    def add(self, totals: Mapping[str, Tensor], stream: Stream, deviation: float) -> None:
        """In place. y is kept as rounding left it, so the result is a function of C sums + z."""
        latest = []
        for name, total in totals.items():
            rows = self._rows(name, total)
            weights = self._oldest_first.roll(self.step % len(rows)).to(total.dtype)
            with exact_arithmetic(total.device), full_precision:
                carried = weights.to(total.device, non_blocking=True) @ rows
            latest.append(rows[self.step % len(rows)].view(total.shape).copy_(total))
            total.sub_(carried.view(total.shape), alpha=deviation / self._first)
        add_noise(list(totals.values()), [None] * len(totals), stream, deviation / self._first, 1)
        torch._foreach_sub_(latest, list(totals.values()))
        torch._foreach_div_(latest, -deviation)

    def _rows(self, name: str, total: Tensor) -> Tensor:
        """After a gap or an abandoned step, start afresh: two turns of a record could overlap."""
        step, rows = self._held.pop(name, (None, None))
        shape = len(self._oldest_first), total.numel()
        if rows is None or step != self.step - 1 or rows.shape != shape:
            rows = total.new_zeros(shape)
        self._held[name] = self.step, rows.to(total)
        return self._held[name][1]


def noisy_mean(
    sums: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    stream: Stream,
    *,
    deviation: float,
    divisor: float,
    keep: Mapping[str, Tensor] | None = None,
    past: PastNoise | None = None,
) -> dict[str, Tensor]:
    """Return ``keep × (sum + deviation × y) / divisor``, where y is N(0, 1) without ``past``.

    A missing sum is zero. The sums are overwritten. Noise is added in the sum's precision, float32
    or wider, and only then is the result rounded to the parameter's dtype.
    """
    totals = {
        name: sums[name].contiguous() if name in sums else zero_sum(parameter)
        for name, parameter in parameters.items()
    }
    if deviation == 0:
        torch._foreach_div_(list(totals.values()), divisor)
    elif past is not None:
        past.add(totals, stream, deviation)
        totals = {name: masked(x, (keep or {}).get(name), spare=True) for name, x in totals.items()}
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

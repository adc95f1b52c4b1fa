"""The strategy of banded noise (Choquette-Choo et al., 2023): how steps share their noise.

C is the lower triangular Toeplitz matrix of some coefficients c of norm 1, and the steps' noise is
``C⁻¹ z``. With ``C w = 1``, the running sums of that noise have the mean variance
``L = mean(cumsum(w²))``.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eachgrad.privacy import dependencies
from eachgrad.privacy.accounting.composition import Floats

MOST_BANDS = 1024
_HORIZON = 2**14  # By then w has settled, and a longer run's best c is nearly the same.


class Strategy(NamedTuple):
    coefficients: tuple[float, ...]
    error: float  # L


@lru_cache(maxsize=32)
def strategy(bands: int, steps: int) -> Strategy:
    """The coefficients with the least L. ε rests only on their number and their norm."""
    if bands == 1:
        return Strategy((1.0,), (steps + 1) / 2)
    horizon = min(steps, _HORIZON)
    root = np.cumprod([1, *(1 - 0.5 / np.arange(1, bands))])  # That of the running sum itself.
    minimize = dependencies.module("scipy.optimize").minimize
    found = minimize(_log_error, root, (horizon,), "L-BFGS-B", jac=True, options={"ftol": 1e-8}).x
    c = found / np.linalg.norm(found)
    squares, rest = _solved(c, np.ones(horizon)) ** 2, steps - horizon
    total = (
        squares @ (steps - np.arange(horizon, dtype=float)) + squares[-1] * rest * (rest + 1) / 2
    )
    return Strategy(tuple(c.tolist()), float(total / steps))


def _solved(c: Floats, values: Floats) -> Floats:
    solution: Floats = dependencies.module("scipy.signal").lfilter([1.0], c, values)
    return solution


def _log_error(c: Floats, steps: int) -> tuple[float, Floats]:
    """``log(L × |c|²)``, which ignores c's scale, and its gradient."""
    with np.errstate(all="ignore"):
        w = _solved(c, np.ones(steps))
        weighted = w * np.arange(steps, 0, -1) / steps
        error = w @ weighted
        pulled = _solved(c, weighted[::-1])[::-1]
        lagged = np.correlate(np.pad(pulled, (0, len(c) - 1)), w)
        value, gradient = np.log(error * (c @ c)), 2 * (c / (c @ c) - lagged / error)
    if not (np.isfinite(value) and np.isfinite(gradient).all()):  # The recurrence has blown up.
        return 1e3, np.zeros_like(c)
    return float(value), gradient

"""Calibrating the noise before there is an engine."""

import math
from collections.abc import Iterable

from eachgrad import arguments
from eachgrad.compat.opacus.accountants.accountant import create_accountant

__all__ = ["get_noise_multiplier"]


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "rdp",
    epsilon_tolerance: float = 0.01,
    alphas: Iterable[float] | None = None,
    eps_error: float | None = None,
    delta_error: float | None = None,
) -> float:
    """Return the least noise multiplier within the target: to four digits, whatever the tolerances.

    >>> get_noise_multiplier(target_epsilon=3, target_delta=1e-5, sample_rate=0.02, epochs=40)
    1.541
    """
    arguments.one_of(epochs=epochs, steps=steps)
    rate = arguments.sample_rate(sample_rate)
    if epochs is not None:
        steps = math.ceil(round(arguments.positive("epochs", epochs) / rate, 6))
    target = arguments.positive("target_epsilon", target_epsilon)
    delta = arguments.probability("target_delta", target_delta)
    count = arguments.count("steps", steps)
    return create_accountant(accountant)._noise_for(target, delta, rate, count, alphas)

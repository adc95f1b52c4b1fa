"""ε for Poisson-sampled Gaussian steps, with add-or-remove neighbours, from ``dp-accounting``."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.privacy import dependencies
from eachgrad.privacy.accounting import composition

# The series for orders near 1 may not converge.
_RENYI_ORDERS = [*(quarters / 4 for quarters in range(7, 44)), *range(11, 65), 128, 256, 512, 1024]
_WIDEST_LOSS_SPAN = 2000.0  # Beyond this, ε is in the hundreds and exp() overflows in the PLD.
_MOST_PLD_STEPS = 10**7  # Composing more takes minutes.
# What one step's share of the FFT may take from δ. The most seen is 9e-17.
_PLD_ROUNDING = 2e-15
_LEAST_LOG = -700.0  # The PLD divides by about δ × exp(-ε), which loses its digits below this.
_RENYI_ROUNDING = 1e-15  # What one step's divergence may lose. Without it, a tiny ε reads as zero.
_MOST_STEPS = 10**12  # Beyond this, those losses add up to a visible part of ε.
_FINEST_EPSILON = 1e-4  # A smaller ε gets this one's grid.
_NOISE_RANGE = (1e-100, 1e9)  # Outside it the arithmetic overflows, so less noise is assumed.
_MOST_NOISE = 2.0**20
_LEAST_NOISE = 2.0**-20
_FEW_KINDS = 4  # More kinds of step than these are a schedule.
_WIDEST_SCHEDULE_SPAN = 500.0
_MOST_KINDS, _LEVELS_PER_OCTAVE = 256, 256  # Beyond this many, noise is rounded to these levels.


class Phase(NamedTuple):
    """A run of steps with the same settings."""

    noise_multiplier: float
    sample_rate: float
    steps: int

    def event(self) -> Any:
        """Return these steps as a ``dp_accounting.DpEvent``."""
        events = dependencies.module(dependencies.ACCOUNTING)
        noise = events.GaussianDpEvent(self.noise_multiplier)
        step = events.PoissonSampledDpEvent(self.sample_rate, noise)
        return events.SelfComposedDpEvent(step, self.steps)


def checked_phase(noise_multiplier: object, sample_rate: object, steps: object) -> Phase:
    return Phase(
        arguments.not_negative("noise_multiplier", noise_multiplier),
        arguments.sample_rate(sample_rate),
        arguments.count("steps", steps, least=0),
    )


def epsilon_for(*, noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """Return an upper bound on the ε of ``steps`` steps of DP-SGD. Zero noise gives ``inf``.

    >>> round(epsilon_for(noise_multiplier=1.54, sample_rate=0.02, steps=2000, delta=1e-5), 3)
    2.753
    """
    return composed_epsilon([checked_phase(noise_multiplier, sample_rate, steps)], delta)


def noise_for(*, epsilon: float, sample_rate: float, steps: int, delta: float) -> float:
    """Return the least noise multiplier, to four digits, that spends at most ``epsilon``.

    >>> noise_for(epsilon=2.754, sample_rate=0.02, steps=2000, delta=1e-5)
    1.54
    """
    rate, steps = arguments.sample_rate(sample_rate), arguments.count("steps", steps)
    return calibrate(
        lambda noise: composed_epsilon([Phase(noise, rate, steps)], delta),
        arguments.positive("epsilon", epsilon),
    )


def calibrate(spent: Callable[[float], float], target: float) -> float:
    """Return the least noise multiplier, to four digits, with ``spent(noise) <= target``."""

    @cache
    def excess(noise: float) -> float:
        # On this scale the curve is nearly straight, so the search takes few rounds.
        return math.log(max(spent(noise) / target, 1e-9))

    high = 1.0
    while excess(high) > 0:
        high *= 2
        if high > _MOST_NOISE:
            raise InvalidArgument(f"No noise level reaches ε={target:g}. Raise ε or δ.")
    while excess(high / 2) <= 0:
        high /= 2
        if high < _LEAST_NOISE:
            return high
    ends = math.log2(high) - 1, math.log2(high)
    brentq = dependencies.module("scipy.optimize").brentq
    root = 2 ** brentq(lambda power: excess(2**power), *ends, xtol=2e-5)
    decimals = 3 - math.floor(math.log10(root))
    noise: float = round(root, decimals)
    while excess(noise) > 0:
        noise = round(noise + 10**-decimals, decimals)
    return noise


def composed_epsilon(phases: Iterable[Phase], delta: float) -> float:
    """Return an upper bound on the ε of all the phases together.

    It comes from privacy loss distributions, with an allowance in δ for their rounding, or from
    Rényi DP if δ is so small that they give no bound or a worse one.
    """
    delta, taken = arguments.probability("delta", delta), _kinds(phases)
    if not taken or _lacks_noise(taken):
        return math.inf if taken else 0.0
    steps = sum(phase.steps for phase in taken)
    rounding, epsilon = _PLD_ROUNDING * steps, math.inf
    if steps <= _MOST_PLD_STEPS and rounding < delta:
        epsilon = _pld_epsilon(taken, delta - rounding)
        if math.log(delta - rounding) - epsilon < _LEAST_LOG:
            epsilon = math.inf
        elif rounding < delta / 1000:  # Until it takes up much of δ, Rényi's bound is looser.
            return epsilon
    return min(epsilon, renyi_epsilon(taken, delta)[0])


def renyi_epsilon(
    phases: Iterable[Phase], delta: float, orders: Iterable[float] | None = None
) -> tuple[float, float]:
    """Return the least of Rényi DP's upper bounds on ε, and the order that gives it."""
    delta, taken = arguments.probability("delta", delta), _kinds(phases)
    tried = tuple(
        arguments.number("Each order", order, "above 1 and at most 1e6", lambda x: 1 < x <= 1e6)
        for order in (_RENYI_ORDERS if orders is None else orders)
    )
    arguments.count("The number of orders", len(tried))
    if not taken or _lacks_noise(taken):
        return (math.inf if taken else 0.0), 0.0
    divergences = sum(
        steps * (_divergences(noise, rate, tried) + _RENYI_ROUNDING) for noise, rate, steps in taken
    )
    rdp = dependencies.module(dependencies.ACCOUNTING).rdp
    epsilon, order = rdp.compute_epsilon(tried, divergences, delta)
    return float(epsilon), float(order)


def _kinds(phases: Iterable[Phase]) -> tuple[Phase, ...]:
    """Like steps together, so that a run ends at the same ε however often it resumed."""
    taken = _merged(Phase(min(noise, _NOISE_RANGE[1]), rate, n) for noise, rate, n in phases if n)
    if sum(phase.steps for phase in taken) > _MOST_STEPS:
        raise InvalidArgument(
            f"ε cannot be computed accurately for more than {_MOST_STEPS:,} steps. "
            "Use fewer steps or epochs."
        )
    if len(taken) <= _MOST_KINDS or _lacks_noise(taken):
        return taken
    return _merged(Phase(_rounded_down(noise), rate, steps) for noise, rate, steps in taken)


def _merged(phases: Iterable[Phase]) -> tuple[Phase, ...]:
    counts: Counter[tuple[float, float]] = Counter()
    for noise, rate, steps in phases:
        counts[noise, rate] += steps
    return tuple(Phase(*kind, steps) for kind, steps in counts.items())


def _rounded_down(noise: float) -> float:
    """Less noise only raises ε."""
    return min(noise, 2 ** (math.floor(math.log2(noise) * _LEVELS_PER_OCTAVE) / _LEVELS_PER_OCTAVE))


def _lacks_noise(phases: tuple[Phase, ...]) -> bool:
    return any(phase.noise_multiplier < _NOISE_RANGE[0] for phase in phases)


@lru_cache(maxsize=256)
def _pld_epsilon(phases: tuple[Phase, ...], delta: float) -> float:
    """Refine the grid of privacy losses until it overstates ε by about one part in 10,000.

    Every grid gives an upper bound. Its relative excess is near 2 × steps × (spacing / ε)². A
    schedule, where each kind of step costs a transform, stops at one part in 1,000.
    """
    span = max(composition.loss_span(noise, rate) for noise, rate, _ in phases)
    if span > _WIDEST_LOSS_SPAN:
        return math.inf
    steps = sum(phase.steps for phase in phases)
    spacing = _power_of_two_below(min(span / 256, 1.0))
    is_schedule = len(phases) > _FEW_KINDS and span < _WIDEST_SCHEDULE_SPAN
    on_grid = composition.epsilon_on_grid if is_schedule else _in_pairs
    while True:
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            epsilon = on_grid(phases, spacing, delta)
        if not 0 < epsilon < math.inf:
            return epsilon
        share = min(0.006 / math.sqrt(steps), 0.002) * (4 if is_schedule else 1)
        wanted = max(max(epsilon, _FINEST_EPSILON) * share, span / 2**17)
        if wanted >= spacing:
            return epsilon
        spacing = _power_of_two_below(wanted)


def _in_pairs(phases: tuple[Phase, ...], spacing: float, delta: float) -> float:
    runs = (_one_step(noise, rate, spacing).self_compose(n) for noise, rate, n in phases)
    return float(reduce(lambda a, b: a.compose(b), runs).get_epsilon_for_delta(delta))


def _power_of_two_below(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))


@lru_cache(maxsize=16)
def _one_step(noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
    pld = dependencies.module(dependencies.ACCOUNTING).pld
    return pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
    )


@lru_cache(maxsize=4096)
def _divergences(noise_multiplier: float, sample_rate: float, orders: tuple[float, ...]) -> Any:
    accountant = dependencies.module(dependencies.ACCOUNTING).rdp.RdpAccountant(orders)
    return accountant.compose(Phase(noise_multiplier, sample_rate, 1).event()).rdp.clip(min=0)


def rounded_up(epsilon: float, decimals: int = 3) -> str:
    """Format ε so that the text is still an upper bound."""
    if math.isinf(epsilon):
        return "inf"
    return f"{math.ceil(round(epsilon * 10**decimals, 6)) / 10**decimals:.{decimals}f}"

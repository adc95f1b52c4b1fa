"""The ε of a noise schedule: many kinds of step, composed in one Fourier transform.

``dp-accounting`` builds each kind point by point in Python, and composes them in pairs, which takes
a minute for a long schedule. This is its pessimistic "connect the dots" method, on arrays.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eachgrad.privacy import dependencies

Floats = NDArray[np.float64]

_TAIL = 5e-16  # The mass that may lie beyond each end of the transform's window.
_ORDERS = 2.0 ** np.arange(-6, 12, 0.5)  # Those at which Chernoff's bound is tried.


class _Losses(NamedTuple):
    """One step's privacy loss is ``(first + i) × spacing`` with probability ``masses[i]``."""

    first: int
    masses: Floats
    infinite: float


def loss_span(noise: float, rate: float) -> float:
    """The largest privacy loss of one step, for noise within ten deviations."""
    unsampled = (10 + 0.5 / noise) / noise
    if unsampled > 30:
        return max(unsampled + math.log(rate), 1.0)
    return math.log1p(rate * math.expm1(unsampled))


def epsilon_on_grid(
    phases: Sequence[tuple[float, float, int]], spacing: float, delta: float
) -> float:
    """An upper bound, for (noise multiplier, sample rate, steps) whose spans exp() can take."""
    counts = [steps for _, _, steps in phases]
    sides = (
        [_one_step(noise, rate, spacing, adds) for noise, rate, _ in phases]
        for adds in (False, True)
    )
    return max(_epsilon(kinds, counts, spacing, delta) for kinds in sides)


def _one_step(noise: float, rate: float, spacing: float, adds: bool) -> _Losses:
    far, near = loss_span(noise, rate), loss_span(noise, 1.0)
    near = min(near, -math.log1p(-rate)) if rate < 1 else near
    low, high = (far, near) if adds else (near, far)
    first = math.floor(-low / spacing)
    points = np.arange(first, math.ceil(high / spacing) + 1, dtype=np.float64)
    deltas = _deltas(points * spacing, noise, rate, adds)
    # δ is piecewise linear in exp(ε), and each bend in it is a mass.
    slopes = np.diff(deltas) / math.expm1(spacing)
    before = np.concatenate([[deltas[0] - 1], slopes * math.exp(spacing)])
    return _Losses(first, (np.append(slopes, 0) - before).clip(min=0), float(deltas[-1]))


def _deltas(epsilons: Floats, noise: float, rate: float, adds: bool) -> Floats:
    """δ(ε): the positive part of ``a P - b Q``, for Gaussians P and Q that lie 1 / noise apart."""
    special, grown = dependencies.module("scipy.special"), np.expm1(epsilons)
    a, b = rate - (1 - rate) * grown, rate * np.exp(epsilons)
    if not adds:
        a, b = np.full_like(grown, rate), grown + rate
    deltas, crosses = (a - b.clip(max=0)).clip(min=0), (a > 0) & (b > 0)
    a, ratio = a[crosses], np.log(b[crosses] / a[crosses])
    upper = special.ndtr(0.5 / noise - ratio * noise)
    deltas[crosses] = a * (upper - np.exp(ratio + special.log_ndtr(-0.5 / noise - ratio * noise)))
    return np.minimum.accumulate(deltas.clip(0, 1))


def _window(kinds: list[_Losses], counts: list[int], spacing: float) -> tuple[int, int]:
    """The grid points between which the total loss lies, but for ``_TAIL`` on each side."""
    start = min(kind.first for kind in kinds)
    grid = np.arange(start, max(kind.first + len(kind.masses) for kind in kinds)) * spacing
    ends = []
    for signed in (-grid, grid):
        orders, top = _ORDERS[signed.max() * _ORDERS < 600], signed.max()
        powers, total = np.exp(np.outer(orders, signed)), np.zeros(len(orders))
        for (first, masses, _), count in zip(kinds, counts, strict=True):
            total += count * np.log(powers[:, first - start :][:, : len(masses)] @ masses)
        bounds = (total - math.log(_TAIL)) / orders
        ends.append(math.ceil(bounds[np.isfinite(bounds)].min(initial=top * sum(counts)) / spacing))
    return -ends[0], ends[1]


def _epsilon(kinds: list[_Losses], counts: list[int], spacing: float, delta: float) -> float:
    fft = dependencies.module("scipy.fft")
    low, high = _window(kinds, counts, spacing)
    size = fft.next_fast_len(high - low + 1, real=True)
    spectrum, infinite = np.ones(size // 2 + 1, complex), 2 * _TAIL
    for kind, count in zip(kinds, counts, strict=True):
        wrapped = np.bincount((kind.first + np.arange(len(kind.masses))) % size, kind.masses, size)
        spectrum *= fft.rfft(wrapped) ** count
        infinite += count * kind.infinite
    masses = np.roll(fft.irfft(spectrum, size), -low)
    pmf = dependencies.module(dependencies.ACCOUNTING).pld.pld_pmf
    total = pmf.DensePLDPmf(spacing, low, masses, infinite, pessimistic_estimate=True)
    return float(total.get_epsilon_for_delta(delta))

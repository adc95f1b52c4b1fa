"""Gaussian noise from random words, by the Box-Muller transform, fused with scaling and masking.

Three words make a pair of values: two give the radius and one the angle. The radius's uniform has
62 bits, so the noise reaches 9.3 deviations; 24 bits, as in ``torch.randn``, reach 5.8.

The words are three rows of equal length: the radius's high bits, its low bits, and the angle.
Column i gives the noise of values i (the cosine) and i + columns (the sine).

Floats are unevenly spaced, so the lowest bits of a noisy sum can tell what the sum was (Mironov,
2012). Each noisy sum is therefore rounded to a grid that depends on the deviation alone, and that
is much coarser than the sampler's own steps.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels.switch import can_tune

_BLOCK = 64  # Columns come in multiples of what the widest kernel takes at once.
_GRID_BITS = 12  # Rounding adds at most 5e-9 to the variance, as a share of it.


def words_needed(count: int) -> int:
    return 3 * _BLOCK * math.ceil(count / (2 * _BLOCK))


@lru_cache(maxsize=16)
def _rounder(deviation: float, dtype: torch.dtype) -> float:
    """The power of two whose last place is the grid: adding it and taking it away again rounds.

    Dividing by the grid instead could overflow.
    """
    limits = torch.finfo(dtype)
    grid = math.ldexp(0.5, math.frexp(deviation)[1] - _GRID_BITS)
    return min(max(grid / limits.eps, limits.tiny), 1 / limits.tiny)


def add_gaussian(
    values: Tensor, words: NDArray[np.uint32], deviation: float, scale: float, keep: Tensor | None
) -> None:
    """In place, ``values = keep × round(values + deviation × noise) × scale``.

    ``round`` gives a multiple of the largest power of two up to ``deviation / 4096``, never -0.
    ``values`` and ``keep`` are flat and contiguous; ``words`` has ``words_needed`` entries.
    """
    flags_fit = keep is None or (
        keep.shape == values.shape and keep.dtype == torch.bool and keep.is_contiguous()
    )
    if not (flags_fit and values.is_contiguous() and len(words) == words_needed(values.numel())):
        raise ValueError("The values, their random words and their mask do not match.")
    rows = torch.from_numpy(words.view(np.int32).reshape(3, -1))
    rounder = _rounder(deviation, values.dtype)
    if can_tune(values):
        from eachgrad.kernels.tuned_gaussian import add_noise

        count, columns = values.numel(), len(words) // 3
        add_noise(1, values, rows, keep, count, columns, float(deviation), rounder, float(scale))
        return
    noise = stock_gaussian(rows.to(values.device), values.dtype)
    values.add_(noise[: len(values)], alpha=deviation)
    shift = torch.full_like(values, rounder).copysign_(values)
    values.add_(shift).sub_(shift).mul_(scale)
    if keep is not None:
        values.masked_fill_(~keep, 0)


def stock_gaussian(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Standard normal values [2 × columns] from int32 words [3, columns]."""
    # Floats are coarse near 1, so a uniform above 1/2 is held as its distance from 1.
    upper = (rows[0] << 1).bitwise_right_shift_(31)  # -1 there, and 0 elsewhere
    high, low = (rows[:2] ^ upper).bitwise_and_(0x7FFFFFFF).to(dtype)
    distance = low.add_(0.5).mul_(2.0**-62).add_(high, alpha=2.0**-31)
    from_one = torch.neg(distance, out=high).log1p_()
    radius = distance.log_().lerp_(from_one, upper.neg_().to(dtype)).mul_(-2).sqrt_()
    angle = rows[2].to(dtype).add_(0.5).mul_(math.pi * 2.0**-31)
    return torch.stack([angle.cos(), angle.sin()]).mul_(radius).view(-1)

"""Gaussian noise from random words, by the Box-Muller transform.

Three words make a pair of values: two give the radius and one the angle. The radius's uniform has
62 bits, so the noise reaches 9.3 deviations; 24 bits, as in ``torch.randn``, reach 5.8.

Floats are unevenly spaced, so the lowest bits of a noisy sum can tell what the sum was (Mironov,
2012). Each noisy sum is therefore rounded to a grid that depends on the deviation alone, and that
is much coarser than the sampler's own steps.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

_GRID_BITS = 12  # Rounding adds at most 5e-9 to the variance, as a share of it.


@lru_cache(maxsize=16)
def rounder_for(deviation: float, dtype: torch.dtype) -> float:
    """The power of two whose last place is the grid: adding it and taking it away again rounds.

    Dividing by the grid instead could overflow.
    """
    limits = torch.finfo(dtype)
    grid = math.ldexp(0.5, math.frexp(deviation)[1] - _GRID_BITS)
    return min(max(grid / limits.eps, limits.tiny), 1 / limits.tiny)


def release(
    values: Tensor, noise: Tensor, deviation: float, scale: float, keep: Tensor | None
) -> None:
    """In place, ``values = keep × round(values + deviation × noise) × scale``. All are flat.

    ``round`` gives a multiple of the largest power of two up to ``deviation / 4096``, never -0.
    """
    values.add_(noise[: len(values)], alpha=deviation)
    shift = torch.full_like(values, rounder_for(deviation, values.dtype)).copysign_(values)
    values.add_(shift).sub_(shift).mul_(scale)
    if keep is not None:
        values.masked_fill_(~keep, 0)


def gaussian(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Standard normal values [2, columns], the cosines and the sines, from int32 words.

    The three rows are the radius's high bits, its low bits, and the angle.
    """
    # Floats are coarse near 1, so a uniform above 1/2 is held as its distance from 1.
    upper = (rows[0] << 1).bitwise_right_shift_(31)  # -1 there, and 0 elsewhere
    high, low = (rows[:2] ^ upper).bitwise_and_(0x7FFFFFFF).to(dtype)
    distance = low.add_(0.5).mul_(2.0**-62).add_(high, alpha=2.0**-31)
    from_one = torch.neg(distance, out=high).log1p_()
    radius = distance.log_().lerp_(from_one, upper.neg_().to(dtype)).mul_(-2).sqrt_()
    angle = rows[2].to(dtype).add_(0.5).mul_(math.pi * 2.0**-31)
    return torch.stack([angle.cos(), angle.sin()]).mul_(radius)

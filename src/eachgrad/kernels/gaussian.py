"""Gaussian noise from random words, by the Box-Muller transform, fused with scaling and masking.

Three words make a pair of values: two give the radius and one the angle. The radius's uniform has
62 bits, so the noise reaches 9.3 deviations; 24 bits, as in ``torch.randn``, reach 5.8.

The words are three rows of equal length: the radius's high bits, its low bits, and the angle.
Column i gives the noise of values i (the cosine) and i + columns (the sine).
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels.switch import can_tune

_BLOCK = 64  # Columns come in multiples of what the widest kernel takes at once.


def words_needed(count: int) -> int:
    return 3 * _BLOCK * math.ceil(count / (2 * _BLOCK))


def add_gaussian(
    values: Tensor, words: NDArray[np.uint32], deviation: float, scale: float, keep: Tensor | None
) -> None:
    """In place, ``values = keep × (values + deviation × noise) × scale``.

    ``values`` and ``keep`` are flat and contiguous; ``words`` has ``words_needed`` entries.
    """
    flags_fit = keep is None or (
        keep.shape == values.shape and keep.dtype == torch.bool and keep.is_contiguous()
    )
    if not (flags_fit and values.is_contiguous() and len(words) == words_needed(values.numel())):
        raise ValueError("The values, their random words and their mask do not match.")
    rows = torch.from_numpy(words.view(np.int32).reshape(3, -1))
    if can_tune(values):
        from eachgrad.kernels.tuned_gaussian import add_noise

        count, columns = values.numel(), len(words) // 3
        add_noise(1, values, rows, keep, count, columns, float(deviation), float(scale))
        return
    noise = stock_gaussian(rows.to(values.device), values.dtype)
    values.add_(noise[: len(values)], alpha=deviation).mul_(scale)
    if keep is not None:
        values.masked_fill_(~keep, 0)


def stock_gaussian(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Standard normal values [2 × columns] from int32 words [3, columns]."""
    high, low = (rows[:2] & 0x7FFFFFFF).to(dtype)
    uniform = low.add_(0.5).mul_(2.0**-62).add_(high, alpha=2.0**-31)
    radius = uniform.log_().mul_(-2).sqrt_()
    angle = rows[2].to(dtype).add_(0.5).mul_(math.pi * 2.0**-31)
    return torch.stack([angle.cos(), angle.sin()]).mul_(radius).view(-1)

"""Norms of sums of outer products, without forming them (Goodfellow 2015; Li et al. 2022).

|left^T right|^2 is the sum of (left left^T) * (right right^T). Its terms have both signs, so it
can cancel to less than the truth, and a norm that is too small breaks clipping. Samples that lose
many digits are therefore done again with more, or rounded upwards. So are those with a huge
factor, beside which the other's squares may underflow although the product is not small.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from eachgrad.kernels.switch import can_tune, recorded
from eachgrad.kernels.threads import parts_for, scratch

Factors = Callable[[Tensor], tuple[Tensor, Tensor]]

# A sum is trusted down to these shares of its diagonal terms (which set the typical rounding
# error) and of the largest value that it could take (which sets the worst one).
_SHARE_OF_DIAGONAL = 2.0**-6
_SHARE_OF_CEILING = 2.0**-12
_ROUNDINGS = 4  # units in the last place allowed for an inner product
_UNDERFLOWS = 2.0**20  # enough that the slack for rounding covers a million lost squares
HUGE = 2.0**64  # a position's squared length, beyond which underflow in the other factor matters

SPARE = 8  # rows and columns beyond a Gram matrix: the tuned kernel's blocks overrun, then zeros
RUN = 384  # values of each position that it stages at once
STAGE_PITCH = RUN + 16  # an odd number of cache lines
_WORTH_COMPILING = 1 << 18  # multiplications
_NO_TAPS = torch.empty(0, dtype=torch.int64, device="cpu")
_MOST_POSITIONS = 256  # or the stage leaves the second-level cache


class Factor(NamedTuple):
    """A [samples, positions, width] tensor, with either positions or values adjacent in memory."""

    positions: int
    width: int
    sample_stride: int
    position_stride: int
    value_stride: int


def squared_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return |left[n]^T right[n]|^2, shape [samples], never below the truth but for 1 part in 1e3.

    `left` is [samples, positions, rows] and `right` is [samples, positions, columns]. Without
    cancellation the result is exact to rounding.

    >>> squared_norms(torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[2.0]]]))
    tensor([100.])
    """
    if left.shape[1] == 1:
        first, second = (torch.linalg.vector_norm(t, dim=(1, 2)) for t in (left, right))
        huge = F.threshold(first + second, HUGE**0.5, 0, inplace=True)
        lost = _underflow(left.dtype) * max(left.shape[2], right.shape[2]) ** 0.5
        return torch.hypot(first * second, huge.mul_(lost)).square_()

    def factors(rows: Tensor) -> tuple[Tensor, Tensor]:
        return left[rows], right[rows]

    if is_tuned(left, right):
        return tuned_norms(left, right, None, factors)
    return from_grams(left @ left.mT, right @ right.mT, factors)


def is_tuned(left: Tensor, right: Tensor) -> bool:
    positions = max(left.shape[1], right.shape[1])
    large = positions * (left.numel() + right.numel()) >= _WORTH_COMPILING
    suits = large and positions <= _MOST_POSITIONS and 2 * len(left) >= torch.get_num_threads()
    return suits and can_tune(left, right) and not recorded(left, right)


def tuned_norms(left: Tensor, right: Tensor, taps: Tensor | None, factors: Factors) -> Tensor:
    """Return the same by the tuned kernel. With `taps`, the right factor is patches of `right`.

    Tap k of position p is then right[:, taps[k, p]], or zero where that is `nowhere`. Taps must
    keep the positions' order. `factors(rows)` gives the factors of the samples to be redone.
    """
    from eachgrad.kernels.gram_kernel import gram_sums

    sides = [side if 1 in side.stride()[1:] else side.contiguous() for side in (left, right)]
    layouts = [Factor(*side.shape[1:], *side.stride()) for side in sides]
    pitches = [layout.positions + SPARE for layout in layouts]
    own = (max(pitches) + SPARE) * STAGE_PITCH + sum(pitch * (pitch + 2) for pitch in pitches)
    samples, own = len(left), own + -own % 16
    sums, parts = left.new_empty(4, samples), parts_for(samples)
    taps = _NO_TAPS if taps is None else taps
    gram_sums(parts, *sides, taps, sums, scratch(parts * own), *layouts, (samples, len(taps), own))
    return _guarded(sums[0], sums[1], sums[2], sums[3], factors)


def nowhere(pixels: int) -> int:
    """The tap that stands for padding."""
    return pixels + SPARE - 1


def from_grams(first: Tensor, second: Tensor, factors: Factors) -> Tensor:
    """Return the same from the two Gram matrices, [samples, positions, positions].

    `first` is overwritten. `factors(rows)` gives `left` and `right` for the samples to be redone.
    """
    lengths = first.diagonal(dim1=1, dim2=2) + second.diagonal(dim1=1, dim2=2)
    huge = F.threshold(lengths, HUGE, 0, inplace=True).sqrt_().sum(1)
    terms = first.mul_(second)
    diagonal = terms.diagonal(dim1=1, dim2=2)
    return _guarded(terms.sum((1, 2)), diagonal.sum(1), diagonal.sqrt().sum(1), huge, factors)


def _underflow(dtype: torch.dtype) -> float:
    """A number whose square is the smallest above zero."""
    limits = torch.finfo(dtype)
    return math.sqrt(limits.tiny) * math.sqrt(limits.eps)


def _guarded(
    total: Tensor, diagonal: Tensor, roots: Tensor, huge: Tensor, factors: Factors
) -> Tensor:
    """`huge` adds up the lengths of the positions at which a factor is huge."""
    ceiling = torch.add(roots, huge, alpha=_UNDERFLOWS * _underflow(total.dtype)).square_()
    floor = torch.maximum(_SHARE_OF_DIAGONAL * diagonal, _SHARE_OF_CEILING * ceiling)
    trusted = total >= floor
    if not can_branch_on(total):
        slack = 2 * _ROUNDINGS * torch.finfo(total.dtype).eps * ceiling
        return torch.where(trusted, total, total.clamp(min=0) + slack)
    doubtful = (~trusted).nonzero().flatten()
    if len(doubtful):
        total[doubtful] = _carefully(*factors(doubtful))
    return total


def can_branch_on(values: Tensor) -> bool:
    """Whether reading `values` costs no synchronisation with a device."""
    return values.device.type == "cpu"


def _carefully(left: Tensor, right: Tensor) -> Tensor:
    """The squared norms, plus the rounding error of the sum that they are going to scale."""
    dtype = left.dtype
    left, right = left.double(), right.double()
    if dtype == torch.float64:
        pairs = zip(left, right, strict=True)
        norms = torch.stack([torch.linalg.vector_norm(a.T @ b) for a, b in pairs])
    else:
        norms = ((left @ left.mT) * (right @ right.mT)).sum((1, 2)).clamp(min=0).sqrt()
    largest = (left.norm(dim=2) * right.norm(dim=2)).sum(1)
    return torch.add(norms, largest, alpha=_ROUNDINGS * torch.finfo(dtype).eps).square().to(dtype)

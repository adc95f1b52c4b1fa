"""Norms of sums of outer products, without forming them (Goodfellow 2015; Li et al. 2022).

|left^T right|^2 is the sum of (left left^T) * (right right^T). Its terms have both signs, so it
can cancel to less than the truth, and a norm that is too small breaks clipping. Samples that lose
many digits are therefore done again with more, or rounded upwards. So are those with a huge
factor, beside which the other's squares may underflow although the product is not small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from eachgrad.kernels import waiting
from eachgrad.kernels.stock.products import wide_product
from eachgrad.precision import wide_dtype

Factors = Callable[[Tensor], tuple[Tensor, Tensor]]

_ROUNDINGS = 4  # units in the last place allowed for an inner product
_UNDERFLOWS = 2.0**20  # enough that the slack for rounding covers a million lost squares
HUGE = 2.0**64  # a position's squared length, beyond which underflow in the other factor matters


@dataclass(frozen=True)
class Guard:
    """A sum's ceiling is the largest value that it could take, given its positions' lengths."""

    lost: float  # What underflow may have taken from a length, for each unit of a huge one.
    # A GPU adds an inner product's terms one after another, and beside a large one it drops the
    # last bits of each. So a Gram matrix's entries may be short by this share.
    drift: float
    is_biased: bool  # Tensor cores cut those bits off, so there the drift is to be expected.
    rounding: float
    huge: float = HUGE
    # A sum is trusted down to these shares of its diagonal terms, which set the typical rounding
    # error, and of its ceiling, which sets the worst one.
    share_of_diagonal: float = 2.0**-6
    share_of_ceiling: float = 2.0**-12
    most_drift: float = 2.0**-10  # On a GPU, as a share of the sum.

    @staticmethod
    @lru_cache(maxsize=256)
    def of(dtype: torch.dtype, widths: int = 0) -> "Guard":
        """For factors of `dtype`, whose widths add up to `widths`."""
        wide = wide_dtype(dtype)
        eps = torch.finfo(wide).eps
        lost = _UNDERFLOWS * _underflow(wide)
        return Guard(lost, widths * eps / 4, dtype != wide, _ROUNDINGS * eps)


def rank_one_norms(left: Tensor, right: Tensor) -> Tensor:
    dtype = wide_dtype(left.dtype)
    first, second = (torch.linalg.vector_norm(t, dim=(1, 2), dtype=dtype) for t in (left, right))
    huge = F.threshold(first + second, HUGE**0.5, 0, inplace=True)
    lost = _underflow(dtype) * max(left.shape[2], right.shape[2]) ** 0.5
    return torch.hypot(first * second, huge.mul_(lost)).square_()


def squared_norms(left: Tensor, right: Tensor) -> Tensor:
    first, second = (wide_product(side, side.mT) for side in (left, right))
    guard = Guard.of(left.dtype, left.shape[2] + right.shape[2])
    return from_grams(first, second, guard, lambda rows: (left[rows], right[rows]))


def from_grams(first: Tensor, second: Tensor, guard: Guard, factors: Factors) -> Tensor:
    """Return the same from the two Gram matrices, [samples, positions, positions].

    `first` is overwritten. `factors(rows)` gives `left` and `right` for the samples to be redone.
    """
    lengths = first.diagonal(dim1=1, dim2=2) + second.diagonal(dim1=1, dim2=2)
    huge = F.threshold(lengths, HUGE, 0, inplace=True).sqrt_().sum(1)
    terms = first.mul_(second)
    diagonal = terms.diagonal(dim1=1, dim2=2)
    sums = terms.sum((1, 2)), diagonal.sum(1), diagonal.sqrt().sum(1), huge
    if waiting.mends_exactly(terms.device):
        return guarded(*sums, factors)
    total, (trusted, ceiling) = sums[0], _trusted(*sums)
    drift = terms.abs_().sum((1, 2)).mul_(guard.drift)
    raised = total.clamp(min=0) + 2 * (drift + guard.rounding * ceiling)
    trusted &= drift <= guard.most_drift * total
    return torch.where(trusted, total + drift if guard.is_biased else total, raised)


def _underflow(dtype: torch.dtype) -> float:
    """A number whose square is the smallest above zero."""
    limits = torch.finfo(dtype)
    return math.sqrt(limits.tiny) * math.sqrt(limits.eps)


def _trusted(total: Tensor, diagonal: Tensor, roots: Tensor, huge: Tensor) -> tuple[Tensor, Tensor]:
    """And the ceilings. `huge` adds up the lengths of the positions at which a factor is huge."""
    guard = Guard.of(total.dtype)
    ceiling = torch.add(roots, huge, alpha=guard.lost).square_()
    floor = torch.maximum(guard.share_of_diagonal * diagonal, guard.share_of_ceiling * ceiling)
    return total >= floor, ceiling


def guarded(
    total: Tensor, diagonal: Tensor, roots: Tensor, huge: Tensor, factors: Factors
) -> Tensor:
    """On the host, the sums that are not trusted are done again."""
    doubtful = (~_trusted(total, diagonal, roots, huge)[0]).nonzero().flatten()
    if len(doubtful):
        total[doubtful] = _carefully(*factors(doubtful))
    return total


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

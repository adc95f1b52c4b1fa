"""Norms of sums of outer products, without forming them (Goodfellow 2015; Li et al. 2022).

|left^T right|^2 is the sum of (left left^T) * (right right^T). Its terms have both signs, so it
can cancel to less than the truth, and a norm that is too small breaks clipping. Samples that lose
many digits are therefore done again with more, or rounded upwards.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eachgrad.kernels.switch import can_tune, recorded
from eachgrad.kernels.threads import parts_for, scratch

Factors = Callable[[Tensor], tuple[Tensor, Tensor]]

# A sum is trusted down to these shares of its diagonal terms (which set the typical rounding
# error) and of the largest value that it could take (which sets the worst one).
_SHARE_OF_DIAGONAL = 2.0**-6
_SHARE_OF_CEILING = 2.0**-12
_ROUNDINGS = 4  # units in the last place allowed for an inner product

SPARE = 8  # rows and columns beyond a Gram matrix, for the tuned kernel's blocks to overrun
_WORTH_COMPILING = 1 << 22  # multiplications
_FEWEST_POSITIONS, _LEAST_WIDTH = 8, 128  # or the tuned kernel's blocks are mostly overhead


class Factor(NamedTuple):
    width: int
    sample_stride: int
    position_stride: int


def squared_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return |left[n]^T right[n]|^2, shape [samples], never below the truth but for 1 part in 1e3.

    `left` is [samples, positions, rows] and `right` is [samples, positions, columns]. Without
    cancellation the result is exact to rounding.

    >>> squared_norms(torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[2.0]]]))
    tensor([100.])
    """
    if left.shape[1] == 1:
        return torch.mul(*(torch.linalg.vector_norm(t, dim=(1, 2)) for t in (left, right))).square()

    def factors(rows: Tensor) -> tuple[Tensor, Tensor]:
        return left[rows], right[rows]

    if is_tuned(left, right):
        total, diagonal, roots = _tuned_sums(left, right).unbind(1)
        return _guarded(total.clone(), diagonal, roots, factors)
    return from_grams(left @ left.mT, right @ right.mT, factors)


def is_tuned(left: Tensor, right: Tensor) -> bool:
    samples, positions, width = *left.shape[:2], left.shape[2] + right.shape[2]
    large = positions >= _FEWEST_POSITIONS and width >= _LEAST_WIDTH
    large = large and samples * positions**2 * width >= _WORTH_COMPILING
    shared_out = samples >= torch.get_num_threads() and left.stride(2) == right.stride(2) == 1
    return large and shared_out and can_tune(left, right) and not recorded(left, right)


def _tuned_sums(left: Tensor, right: Tensor) -> Tensor:
    from eachgrad.kernels.gram_kernel import gram_sums

    samples, positions = left.shape[:2]
    sums, parts = left.new_empty(samples, 3), parts_for(samples)
    memory = scratch(2 * parts * (positions + SPARE) ** 2)
    layouts = (Factor(side.shape[2], *side.stride()[:2]) for side in (left, right))
    gram_sums(parts, left, right, sums, memory, *layouts, (samples, positions))
    return sums


def from_grams(first: Tensor, second: Tensor, factors: Factors) -> Tensor:
    """Return the same from the two Gram matrices, [samples, positions, positions].

    `first` is overwritten. `factors(rows)` gives `left` and `right` for the samples to be redone.
    """
    terms = first.mul_(second)
    diagonal = terms.diagonal(dim1=1, dim2=2)
    return _guarded(terms.sum((1, 2)), diagonal.sum(1), diagonal.sqrt().sum(1), factors)


def _guarded(total: Tensor, diagonal: Tensor, roots: Tensor, factors: Factors) -> Tensor:
    ceiling = roots.square()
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

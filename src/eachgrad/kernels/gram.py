"""Norms of sums of outer products, without forming them (Goodfellow 2015; Li et al. 2022).

|left^T right|^2 is the sum of (left left^T) * (right right^T). Its terms have both signs, so it
can cancel to less than the truth, and a norm that is too small breaks clipping. Samples that lose
many digits are therefore done again with more, or rounded upwards.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Factors = Callable[[Tensor], tuple[Tensor, Tensor]]

# A sum is trusted down to these shares of its diagonal terms (which set the typical rounding
# error) and of the largest value that it could take (which sets the worst one).
_SHARE_OF_DIAGONAL = 2.0**-6
_SHARE_OF_CEILING = 2.0**-12
_ROUNDINGS = 4  # units in the last place allowed for an inner product


def squared_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return |left[n]^T right[n]|^2, shape [samples], never below the truth but for 1 part in 1e3.

    `left` is [samples, positions, rows] and `right` is [samples, positions, columns]. Without
    cancellation the result is exact to rounding.

    >>> squared_norms(torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[2.0]]]))
    tensor([100.])
    """
    if left.shape[1] == 1:
        return torch.mul(*(torch.linalg.vector_norm(t, dim=(1, 2)) for t in (left, right))).square()
    return from_grams(left @ left.mT, right @ right.mT, lambda rows: (left[rows], right[rows]))


def from_grams(first: Tensor, second: Tensor, factors: Factors) -> Tensor:
    """Return the same from the two Gram matrices, [samples, positions, positions].

    `first` is overwritten. `factors(rows)` gives `left` and `right` for the samples to be redone.
    """
    terms = first.mul_(second)
    total, diagonal = terms.sum((1, 2)), terms.diagonal(dim1=1, dim2=2)
    ceiling = diagonal.sqrt().sum(1).square()
    floor = torch.maximum(_SHARE_OF_DIAGONAL * diagonal.sum(1), _SHARE_OF_CEILING * ceiling)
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

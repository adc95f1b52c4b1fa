"""Sums of outer products. Both factors are [samples, *groups, positions, width]."""

import torch
from torch import Tensor

from eachgrad.kernels.stock.products import per_sample_view, wide_product, without_weightless

_PIECES = 3  # bfloat16 values that add up to a float32 one exactly.


def weighted_sum(left: Tensor, right: Tensor, weights: Tensor | None) -> Tensor:
    if weights is not None:
        left, right = without_weightless(weights, left, right)
        if left.shape[-1] <= right.shape[-1]:
            left, right = _weighted(left, right, weights)
        else:
            right, left = _weighted(right, left, weights)
    left, right = (side.movedim(0, -3).flatten(-3, -2) for side in (left, right))
    return wide_product(left.mT, right)


def _weighted(side: Tensor, other: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Rounding the weighted side back to 16 bits could pass the bound, where its terms cancel."""
    rest = side * per_sample_view(weights, side)
    if side.dtype != torch.bfloat16:
        return rest, other.to(rest.dtype)
    pieces = [rest.bfloat16()]
    while len(pieces) < _PIECES:
        pieces.append(rest.sub_(pieces[-1]).bfloat16())
    return torch.cat(pieces), torch.cat([other] * _PIECES)

"""The norms and weighted sums of written-out gradients, each [samples, *shape]."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from eachgrad.kernels.masking import masked
from eachgrad.kernels.stock.products import without_weightless
from eachgrad.precision import wide_dtype, widened


def flat(grads: Tensor) -> Tensor:
    return grads if grads.dim() == 2 else grads.reshape(len(grads), prod(grads.shape[1:]))


def squared_lengths(grads: Tensor) -> Tensor:
    """The sum of squares over all dimensions but the first."""
    if grads.dim() == 1:
        return widened(grads).square()
    # One long float32 accumulation loses digits, so reduce in two stages.
    dims, dtype = tuple(range(2, grads.dim())) or 1, wide_dtype(grads.dtype)
    lengths: Tensor = torch.linalg.vector_norm(grads, dim=dims, dtype=dtype)
    return lengths.square() if grads.dim() == 2 else lengths.square().sum(1)


def squared_norms(grads: Sequence[Tensor], keeps: Sequence[Tensor | None]) -> list[Tensor]:
    return list(map(squared_lengths, map(masked, grads, keeps)))


def weighted_sums(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    return [
        (each @ flat(widened(*without_weightless(each, part)))).view(part.shape[1:])
        for part, each in zip(grads, weights, strict=True)
    ]

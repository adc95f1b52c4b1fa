"""Launching the kernel for norms from Gram matrices, where samples differ in their positions."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu.gram_sizes import MOST_POSITIONS, SPARE, STAGE_PITCH, WORTH_COMPILING
from eachgrad.kernels.cpu.threads import parts_for, scratch
from eachgrad.kernels.stock.gram import guarded


def most_positions(left: Tensor, right: Tensor) -> int:
    """Of a sample that suits the kernel. With more, its gradient is cheaper than half a matrix."""
    rows, columns = left.shape[1], right.shape[1]
    if 8 * (left.numel() + right.numel()) < WORTH_COMPILING or not cpu.suits(left, right):
        return 0
    return min(MOST_POSITIONS, 2 * rows * columns // (rows + columns))


def squared_norms(
    left: Tensor,
    right: Tensor,
    order: NDArray[np.int64],
    spans: NDArray[np.int64],
    factors: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """|Σ left[k]^T right[k]|^2 over each sample's rows k, for factors of shape [rows, width].

    Sample n has spans[n, 1] rows, at least one, listed in ascending order from order[spans[n, 0]].
    `factors(samples)` gives the padded factors of those to be redone.
    """
    from eachgrad.kernels.cpu.ragged_gram_kernel import ragged_gram_sums

    widths, longest = (left.shape[1], right.shape[1]), int(spans[:, 1].max())
    copy, pitch = _whole_lines(longest * max(widths) + 16), longest + SPARE
    own = _whole_lines(2 * copy + (pitch + SPARE) * STAGE_PITCH + 2 * pitch * (pitch + 2))
    sums, parts = left.new_empty(len(spans), 4), parts_for(len(spans))
    tensors = left.contiguous(), right.contiguous(), *map(torch.from_numpy, (order, spans)), sums
    ragged_gram_sums(parts, *tensors, scratch(parts * own), widths, (len(spans), copy, own))
    total, diagonal, roots, huge = sums.T.contiguous()
    return guarded(total, diagonal, roots, huge, factors)


def _whole_lines(values: int) -> int:
    return values + -values % 16

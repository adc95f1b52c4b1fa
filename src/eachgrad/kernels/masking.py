"""Zeroing the coordinates that a mask drops. Its stock twin is `torch.where`."""

import torch
from torch import Tensor

from eachgrad.kernels import cpu


def masked(values: Tensor, keep: Tensor | None, *, spare: bool = False) -> Tensor:
    """`values` where `keep`, and exactly zero elsewhere, even in place of a NaN.

    `spare` values may be overwritten, which saves the page faults of a fresh result.
    """
    if keep is None:
        return values
    if cpu.suits(values) and cpu.suits(keep, dtype=torch.bool):
        # The CPU's `where` branches on each value. Multiplying the bits by 0 or 1 does not.
        bits = values.view(torch.int32)
        in_place = spare and values.is_contiguous()
        return (bits.mul_(keep) if in_place else bits * keep).view(values.dtype)
    return torch.where(keep, values, 0)

"""Zeroing the coordinates that a mask drops. Its stock twin is `torch.where`."""

import torch
from torch import Tensor

from eachgrad.kernels.devices import is_host
from eachgrad.kernels.switch import can_tune


def masked(values: Tensor, keep: Tensor | None, *, spare: bool = False) -> Tensor:
    """`values` where `keep`, and exactly zero elsewhere, even in place of a NaN.

    `spare` values may be overwritten, which saves the page faults of a fresh result.
    """
    if keep is None:
        return values
    suits = values.dtype == torch.float32 and keep.dtype == torch.bool
    if suits and is_host(values.device) and is_host(keep.device) and can_tune(values, keep):
        # The CPU's `where` branches on each value. Multiplying the bits by 0 or 1 does not.
        bits = values.view(torch.int32)
        in_place = spare and values.is_contiguous()
        return (bits.mul_(keep) if in_place else bits * keep).view(values.dtype)
    return torch.where(keep, values, 0)

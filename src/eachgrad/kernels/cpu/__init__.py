"""Kernels that Numba compiles for the CPU. It is imported only once one of them is called."""

import torch
from torch import Tensor

from eachgrad.kernels.devices import is_host
from eachgrad.kernels.switch import can_tune, tuned_enabled


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether tensors that do not exist yet might suit these kernels."""
    return is_host(device) and dtype == torch.float32 and tuned_enabled()


def suits(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether these kernels may take the place of stock operations on these tensors of `dtype`."""
    return all(t.dtype == dtype and is_host(t.device) for t in tensors) and can_tune(*tensors)

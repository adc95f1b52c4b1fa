"""Following autocast, and suspending it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from eachgrad.releases import is_autocast_available


def is_autocasting(x: Tensor) -> bool:
    device = x.device.type
    return is_autocast_available(device) and torch.is_autocast_enabled(device)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast on x's device. Where it is off already, an exported graph gets no node."""
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext()


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a convolution of x would run."""
    if is_autocasting(x) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype

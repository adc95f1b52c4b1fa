"""Which dtype each step runs in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_autocasting(x: Tensor) -> bool:
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast on x's device. Where it is off already, an exported graph gets no node."""
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext()


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a convolution of x would run."""
    if is_autocasting(x) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``x.to(dtype)``, but a cast that does nothing leaves no node in an exported graph."""
    return x if x.dtype == dtype else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it is so already."""
    return x if x.dtype == torch.float64 else cast(x, torch.float32)

"""Sums, norms and statistics are worked out in float32 or wider."""

import torch
from torch import Tensor


def is_half(dtype: torch.dtype | None) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32 in place of a narrower float. Any other dtype stays."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``tensor.to(dtype)``, but a cast that does nothing leaves no node in an exported graph."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float32 if its floats are narrower."""
    return cast(tensor, wide_dtype(tensor.dtype))

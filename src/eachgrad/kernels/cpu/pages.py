"""Large outputs on huge pages. A fresh buffer's page faults can cost more than filling it."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21  # bytes


def empty_like(x: Tensor) -> Tensor:
    """`torch.empty_like` for a CPU tensor, with the hint that NumPy gives Linux for its arrays."""
    out = torch.empty_like(x)
    if out.nbytes >= 2 * _HUGE_PAGE and (advise := _madvise()):
        start = -(-out.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        end = (out.data_ptr() + out.nbytes) // _HUGE_PAGE * _HUGE_PAGE
        advise(start, end - start, mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return out


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return advise

"""Avoiding page faults on Linux. A fresh buffer's can cost more than filling it."""

import ctypes
import mmap
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 1 << 21  # bytes
_LARGEST_IN_THE_HEAP = 31 << 20  # bytes. glibc gives a larger block a mapping of its own.
_PIN = 4096  # bytes. NumPy would never free a much smaller block.


def advised(fresh: Tensor) -> Tensor:
    """The same CPU tensor, with the hint for huge pages that NumPy gives for its arrays."""
    if fresh.nbytes >= 2 * _HUGE_PAGE and (library := _c_library()):
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        end = (fresh.data_ptr() + fresh.nbytes) // _HUGE_PAGE * _HUGE_PAGE
        library.madvise(start, end - start, mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return fresh


class HeldHeap:
    """While this lives, one step's freed memory stays with the process for the next, as on a GPU.

    glibc gives back only the free end of its heap, so one small block at that end holds the rest.
    """

    def __init__(self) -> None:
        self._pin: NDArray[np.uint8] | None = None

    def hold(self) -> None:
        """Hold as much as is in use now, if that is more than before."""
        if (library := _c_library()) is None:
            return
        held = 0 if self._pin is None else self._pin.ctypes.data
        if library.sbrk(0) - held <= _LARGEST_IN_THE_HEAP:
            return
        block = np.empty(_LARGEST_IN_THE_HEAP, np.uint8)  # It is too large for most gaps.
        if held < block.ctypes.data < library.sbrk(0):
            block.resize(_PIN, refcheck=False)  # It shrinks where it lies.
            self._pin = block


@cache
def _c_library() -> ctypes.CDLL | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    library = ctypes.CDLL(None)
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.sbrk.argtypes, library.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return library

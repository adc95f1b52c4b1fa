"""Avoiding page faults on Linux. A fresh buffer's can cost more than filling it."""

import ctypes
import mmap
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 1 << 21  # bytes
_LARGEST_IN_THE_HEAP = 31 << 20  # bytes. glibc gives a larger block a mapping of its own.
_REACH = 1 << 37  # bytes. Mappings lie much further from the heap, on either side.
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
        """Hold the heap up to its last block in use. Nothing here is written to."""
        if (library := _c_library()) is None:
            return
        end = library.sbrk(0)
        below_the_end = range(end - _REACH, end - 2 * _LARGEST_IN_THE_HEAP)
        if self._pin is not None and self._pin.ctypes.data >= below_the_end.stop:
            return
        with suppress(MemoryError):
            blocks = [np.empty(_LARGEST_IN_THE_HEAP, np.uint8)]
            while blocks[-1].ctypes.data in below_the_end:
                blocks.append(np.empty_like(blocks[0]))  # Each fills a gap, until none is left.
            if below_the_end.stop <= blocks[-1].ctypes.data < library.sbrk(0):
                blocks[-1].resize(_PIN, refcheck=False)  # It shrinks where it lies.
                self._pin = blocks[-1]


@cache
def _c_library() -> ctypes.CDLL | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    library = ctypes.CDLL(None)
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.sbrk.argtypes, library.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return library

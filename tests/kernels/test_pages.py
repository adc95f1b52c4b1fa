import platform

import pytest

from tests.kernels.test_compiling import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_a_held_heap_keeps_one_steps_pages_until_it_is_dropped():
    code = """
import ctypes, numpy as np
from eachgrad.kernels.cpu.pages import HeldHeap
library = ctypes.CDLL(None)
library.sbrk.restype = ctypes.c_size_t

def megabytes_after_a_step(hold):
    blocks = [np.empty(4 << 20, np.uint8) for _ in range(75)]
    del blocks[:-1]
    hold()
    del blocks
    return (library.sbrk(0) - start) >> 20

start, heap = library.sbrk(0), HeldHeap()
held = [megabytes_after_a_step(heap.hold) for _ in range(40)]
assert 290 <= min(held[3:]) and max(held) <= 400, held
del heap
assert megabytes_after_a_step(lambda: None) < 70
"""
    run_python(code)

import platform

import pytest

from tests.kernels.test_compiling import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_a_held_heap_keeps_a_steps_pages_and_does_not_grow():
    code = """
import ctypes, torch
from eachgrad.kernels.cpu.pages import HeldHeap
library = ctypes.CDLL(None)
library.sbrk.restype = ctypes.c_size_t

def after_a_step(heap):
    blocks = [torch.empty(1 << 20) for _ in range(75)]
    del blocks[:-1]
    heap.hold()
    del blocks
    return (library.sbrk(0) - start) >> 20

start, heap = library.sbrk(0), HeldHeap()
sizes = [after_a_step(heap) for _ in range(40)]
assert 290 <= min(sizes[3:]) and max(sizes) <= 450, sizes
"""
    run_python(code)

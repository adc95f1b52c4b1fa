import platform
import subprocess
import sys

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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize("stack", ["8192", "hard"])  # Without a limit, mappings lie below the heap.
def test_holding_takes_little_address_space_and_survives_without_any(stack):
    code = """
import re, resource
from eachgrad.kernels.cpu.pages import HeldHeap
size = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = size("VmPeak")
HeldHeap().hold()
assert size("VmPeak") - before < 200 << 20
resource.setrlimit(resource.RLIMIT_AS, (size("VmSize") + (1 << 20), resource.RLIM_INFINITY))
HeldHeap().hold()
"""
    command = ["bash", "-c", f'ulimit -s {stack} && exec "$0" -c "$1"', sys.executable, code]
    subprocess.run(command, check=True, timeout=300)

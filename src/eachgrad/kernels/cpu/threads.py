"""Run compiled code on as many threads as PyTorch uses, and on the same ones where possible.

PyTorch's OpenMP workers spin between operations, so a second pool would fight them for the cores.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from eachgrad import internals

_KEPT_SCRATCH = 1 << 23  # values; anything larger is freed after use

_forked = False
_local = threading.local()


def _after_fork() -> None:
    global _forked
    _forked = True  # the parent's OpenMP workers are gone, and waiting for them would hang


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """GOMP_parallel of the OpenMP runtime that PyTorch is linked to, if it has one."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(internals.library_path()).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def run_on_threads(address: int, argument: int, parts: int) -> None:
    """Call the C function `void (void *)` at `address` from each thread, and wait for them all."""
    threads = torch.get_num_threads()
    if parts > 1 and threads > 1 and not _forked and (parallel := _openmp_parallel()):
        parallel(address, argument, threads, 0)  # a smaller team would make OpenMP end workers
        return
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    helpers = [
        threading.Thread(target=function, args=(argument,)) for _ in range(min(parts, threads) - 1)
    ]
    try:
        for helper in helpers:
            helper.start()
        function(argument)
    finally:
        for helper in helpers:
            if helper.ident is not None:
                helper.join()


def parts_for(items: int) -> int:
    """Into how many parts to split `items` independent pieces of work."""
    return max(1, min(items, torch.get_num_threads()))


def new_counter() -> Tensor:
    """For a kernel's parts to `claim` work from."""
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def scratch(values: int) -> Tensor:
    """Return float32 working memory, good until this thread asks again.

    It is reused, because the page faults of a fresh buffer can cost more than the kernel.
    """
    buffer: Tensor | None = getattr(_local, "buffer", None)
    if buffer is None or len(buffer) < values:
        with torch.inference_mode(False):
            buffer = torch.empty(values, dtype=torch.float32, device="cpu")
        if values <= _KEPT_SCRATCH:
            _local.buffer = buffer
    return buffer


def release_scratch() -> None:
    """Free this thread's working memory."""
    _local.buffer = None

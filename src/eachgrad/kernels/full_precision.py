"""Keeping torch from rounding float32 products to TF32 or bfloat16, as cuDNN does by default.

A norm and the sum that it scales come from different kernels. If either rounds its factors, and
terms cancel, the sum passes the bound. torch has only process-wide flags for this, in two
generations, and reading the older ones raises unless they agree with the newer.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_REDUCED = ("tf32", "bf16")
_MATMULS = [("cuda", "matmul"), ("mkldnn", "matmul")]
# A flag that is not set follows the one above it, so those come first.
_FLAGS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]

_Call = tuple[Callable[..., object], tuple[Any, ...]]


class _FullPrecision:
    """A block in which no flag is reduced. The last thread to leave puts the flags back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._undo: list[_Call] = []

    @property
    def is_on(self) -> bool:
        return self._blocks > 0

    def __enter__(self) -> None:
        with self._lock:
            self._undo += _raise_flags()
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                undo, self._undo = self._undo, []
                for setter, arguments in undo:
                    setter(*arguments)


full_precision = _FullPrecision()


def _raise_flags() -> list[_Call]:
    """Switch off each reduced flag. Returns the calls that undo this, in their order."""
    older: list[_Call] = []  # These also write some newer flags, so they are undone first.
    if _older_cudnn_flag_is_on():
        torch._C._set_cudnn_allow_tf32(False)
        older.append((torch._C._set_cudnn_allow_tf32, (True,)))
    if torch._C._get_onednn_allow_tf32():  # For Intel's GPUs.
        torch._C._set_onednn_allow_tf32(False)
        older.append((torch._C._set_onednn_allow_tf32, (True,)))
    newer = {}
    for flag in _FLAGS:
        if (value := _get(*flag)) in _REDUCED:
            newer[flag] = value
            _set(*flag, "ieee")
    if (level := torch._C._get_float32_matmul_precision()) != "highest":
        if level == "high":
            written = _MATMULS[:1]
            older.append((torch._C._set_cublas_allow_tf32, (True,)))
        else:
            written = _MATMULS
            older.append((torch._C._set_float32_matmul_precision, (level,)))
        newer = {flag: _get(*flag) for flag in written} | newer
        torch._C._set_cublas_allow_tf32(False)
    return older + [(_set, (*flag, value)) for flag, value in newer.items()]


def _older_cudnn_flag_is_on() -> bool:
    try:
        both = _get("cuda", "conv") == _get("cuda", "rnn") == "tf32"
        return both and torch._C._get_cudnn_allow_tf32()
    except RuntimeError:  # It is off, and only the newer flags are on.
        return False

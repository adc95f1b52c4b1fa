"""Whether tuned kernels run, and with vectors of what width. Imports no compiler."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import InvalidArgument

_VARIABLE = "EACHGRAD_TUNED_KERNELS"
_WORDS = dict.fromkeys(["", "1", "on", "true"], True) | dict.fromkeys(["0", "off", "false"], False)

# Shared by all threads, because autograd may run hooks on its own. The newest entry holds.
_choices: dict[object, bool] = {}
_forced_lanes: list[int] = []


@contextmanager
def tuned_kernels(enabled: bool) -> Iterator[None]:
    """Turn every tuned kernel on or off for the whole process, until the block ends.

    With them off, eachgrad computes the same values with stock PyTorch kernels and compiles
    nothing. Outside any block they are on, unless `EACHGRAD_TUNED_KERNELS=0` is in the environment.

    >>> with tuned_kernels(False):
    ...     tuned_enabled()
    False
    """
    if not isinstance(enabled, bool):
        raise InvalidArgument(f"tuned_kernels takes True or False, not {enabled!r}.")
    block = object()
    _choices[block] = enabled
    try:
        yield
    finally:
        del _choices[block]


def tuned_enabled() -> bool:
    if choices := list(_choices.values()):
        return choices[-1]
    word = os.environ.get(_VARIABLE, "")
    if (enabled := _WORDS.get(word.strip().lower())) is None:
        raise InvalidArgument(f"{_VARIABLE} is {word!r}. Set it to 0 or 1, or unset it.")
    return enabled


def can_tune(*tensors: Tensor) -> bool:
    """Whether tuned kernels are on, and these are plain memory that autograd need not follow."""
    records = torch.is_grad_enabled()
    plain = all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (records and tensor.requires_grad)
        and internals.is_plain_memory(tensor)
        for tensor in tensors
    )
    return plain and tuned_enabled() and not (torch.compiler.is_compiling() or is_traced())


def is_traced() -> bool:
    """Whether all work must show as operators, because a step is being recorded."""
    if not internals.dispatch_mode_count():
        return False
    return any(getattr(mode, "is_tracing", False) for mode in internals.dispatch_modes())


def vector_lanes() -> int:
    """How many float32 values one vector holds."""
    return _forced_lanes[-1] if _forced_lanes else _host_lanes()


@cache
def _host_lanes() -> int:
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


@contextmanager
def forced_lanes(lanes: int) -> Iterator[None]:
    """Run the kernels that a host with vectors of 4 (NEON), 8 or 16 (AVX-512) lanes would."""
    _forced_lanes.append(lanes)
    try:
        yield
    finally:
        _forced_lanes.pop()

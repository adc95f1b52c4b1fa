"""Control over the random numbers of the user's code: dropout, augmentation and the like."""

import os
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from eachgrad.generators import default_generators

_CPU = torch.device("cpu")
_DROPOUT_RATES = ("dropout_p", "dropout")  # In fused attention, and in cuDNN's and MPS's LSTM.


class _GeneratorLock:
    """The global generators serve one thread at a time, or two would restore each other's seeds."""

    lock = threading.RLock()
    thread: int | None = None  # The one that has seeded them.

    @classmethod
    def reset(cls) -> None:
        cls.lock, cls.thread = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_GeneratorLock.reset)


class PythonState(NamedTuple):
    """The state of ``random`` and of NumPy's global generator."""

    python: Any
    numpy: Any

    @classmethod
    def now(cls) -> "PythonState":
        return cls(random.getstate(), np.random.get_state(legacy=False))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    def digest(self) -> int:
        """Changes when either generator is used."""
        parts = [np.asarray(part).tobytes() for part in self.numpy["state"].values()]
        return hash((self.python, self.numpy["has_gauss"], *parts))


@contextmanager
def seeded(
    seed: int | None, device: torch.device = _CPU, python: PythonState | None = None
) -> Iterator[None]:
    """Seed torch, NumPy and ``random`` for the block, and then put them back. None does nothing.

    With ``python``, NumPy and ``random`` start from there instead.
    """
    if seed is None:
        yield
        return
    with _GeneratorLock.lock:
        before = PythonState.now()
        states = [(generator, generator.get_state()) for generator in default_generators(device)]
        outer, _GeneratorLock.thread = _GeneratorLock.thread, threading.get_ident()
        try:
            for generator, _ in states:
                generator.manual_seed(seed)
            if python is None:
                random.seed(seed)
                np.random.seed(seed)
            else:
                python.restore()
            yield
        finally:
            _GeneratorLock.thread = outer
            before.restore()
            for generator, state in states:
                generator.set_state(state)


def is_seeded() -> bool:
    """Whether this thread is inside a ``seeded`` block."""
    return _GeneratorLock.thread == threading.get_ident()


def without_dropout(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an operator with a dropout of its own, at a rate of zero."""
    return (
        [0.0 if name in _DROPOUT_RATES else arg for name, arg in zip(names, args, strict=False)],
        {name: 0.0 if name in _DROPOUT_RATES else arg for name, arg in kwargs.items()},
    )

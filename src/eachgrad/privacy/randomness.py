"""Control over the random numbers of the user's code: dropout, augmentation and the like."""

import os
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

_CPU = torch.device("cpu")
_DROPOUT_RATES = ("dropout_p", "dropout")  # In fused attention, and in cuDNN's and MPS's LSTM.


class _Turn:
    """The global generators serve one thread at a time, or two would restore each other's seeds."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Turn, "lock", threading.RLock()))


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


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    accelerators = getattr(torch.get_device_module(device), "default_generators", ())
    return [torch.default_generator, *([accelerators[device.index or 0]] if accelerators else [])]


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
    with _Turn.lock:
        before = PythonState.now()
        states = [(generator, generator.get_state()) for generator in _torch_generators(device)]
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
            before.restore()
            for generator, state in states:
                generator.set_state(state)


def without_dropout(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an operator with a dropout of its own, at a rate of zero."""
    return (
        [0.0 if name in _DROPOUT_RATES else arg for name, arg in zip(names, args, strict=False)],
        {name: 0.0 if name in _DROPOUT_RATES else arg for name, arg in kwargs.items()},
    )

"""Control over the random numbers of the user's code: dropout, augmentation and the like."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CPU = torch.device("cpu")


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    accelerators = getattr(torch.get_device_module(device), "default_generators", ())
    return [torch.default_generator, *([accelerators[device.index or 0]] if accelerators else [])]


@contextmanager
def _restoring_torch(device: torch.device) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _torch_generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def seeded(seed: int | None, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch, NumPy and ``random`` for the block, and then put them back. None does nothing."""
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with _restoring_torch(device):
            for generator in _torch_generators(device):
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def random_state(device: torch.device) -> int:
    """A hash that changes when any of the generators that ``seeded`` covers is used."""
    _, numpy_key, *numpy_rest = np.random.get_state()
    torch_states = [g.get_state().numpy().tobytes() for g in _torch_generators(device)]
    return hash((random.getstate(), np.asarray(numpy_key).tobytes(), *numpy_rest, *torch_states))


def _uniform(given: dict[str, Any]) -> Any:
    low = given.get("from", 0)
    return low + 0.45 * (given.get("to", 1) - low)


def _normal(given: dict[str, Any]) -> Any:
    return given.get("mean", 0) + 0.5 * given.get("std", 1)


def _integer(given: dict[str, Any]) -> Any:
    return (given.get("low", 0) + given["high"]) // 2


# A typical value of each elementwise distribution. The mean makes dropout the identity.
_TYPICAL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: given.get("p", 0.5),
    "exponential": lambda given: 1 / given.get("lambd", 1),
    **dict.fromkeys(["rand", "rand_like", "uniform"], _uniform),
    **dict.fromkeys(["randn", "randn_like", "normal"], _normal),
    **dict.fromkeys(["randint", "randint_like"], _integer),
}


class Draws(TorchDispatchMode):
    """Log torch's random operations and, if ``flatten``, put constants in place of their draws.

    Under a fixed seed, a record's dropout mask still depends on its position and on the batch's
    shape. With constants it depends on neither, so batches of any size and order can be compared.
    ``log`` holds the draws that stayed random, such as permutations.
    """

    def __init__(self, device: torch.device, flatten: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._flatten = flatten
        self.log: list[object] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        names = [argument.name for argument in func._schema.arguments]
        positional = dict(zip(names, args, strict=False))
        if self._flatten and name in _TYPICAL:
            with _restoring_torch(self._device):
                drawn = func(*args, **kwargs)
            value = _TYPICAL[name](positional | kwargs)
            return drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)
        rate = "p" if name == "native_dropout" else "dropout_p"  # The latter is fused attention's.
        if self._flatten and rate in names:
            with _restoring_torch(self._device):
                without = positional | ({rate: 0.0} if rate in positional else {})
                return func(*without.values(), **kwargs)
        before = random_state(self._device)
        result = func(*args, **kwargs)
        if random_state(self._device) != before:
            shapes = [leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            self.log.append((name, *shapes))
        return result

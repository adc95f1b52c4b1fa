"""The random generators that a dataset holds for itself, as each of MONAI's transforms does.

Seeding the global ones misses them, and every worker starts with the same copy of each.
"""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from eachgrad.privacy.randomness import is_seeded

_GENERATORS = (np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_ENDS = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, ModuleType)
_ENTRIES = ("__getitem__", "__call__")
_MOST_ITEMS = 32  # A longer collection holds records, unless it starts with a transform or dataset.


class HeldGenerators:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @cached_property
    def _found(self) -> list[Any]:
        """In an order that is the same in every process."""
        seen: dict[int, Any] = {}
        pending = [self._dataset]
        while pending:
            value = pending.pop()
            if not issubclass(type(value), _ENDS) and id(value) not in seen:
                seen[id(value)] = value
                pending += _parts(value)
        found = (value for value in seen.values() if issubclass(type(value), _GENERATORS))
        return [value for value in found if not isinstance(value, random.SystemRandom)]

    def seed(self, source: random.Random) -> None:
        for generator in self._found:
            seed = source.getrandbits(32)
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(seed).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            else:
                generator.seed(seed)

    @contextmanager
    def following_the_seed(self) -> Iterator[None]:
        """Inside a ``seeded`` block, seed them from it, and then put them back."""
        with ExitStack() as undo:
            if is_seeded() and self._found:
                for generator in self._found:
                    undo.callback(_restoring(generator))
                self.seed(random.Random(random.getrandbits(64)))
            yield


def start_worker(worker: int, then: Any = None) -> None:
    """A DataLoader's ``worker_init_fn``. ``then`` is the user's own."""
    info = get_worker_info()
    assert info is not None
    HeldGenerators(info.dataset).seed(random.Random(info.seed))
    if then is not None:
        then(worker)


def _restoring(generator: Any) -> partial[Any]:
    if isinstance(generator, np.random.BitGenerator):
        return partial(setattr, generator, "state", generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _parts(value: Any) -> Iterable[Any]:
    """What code that is given ``value`` can reach in one move."""
    kind = type(value)
    if issubclass(kind, _GENERATORS):
        return []
    if issubclass(kind, np.random.Generator):
        return [value.bit_generator]
    if issubclass(kind, list | tuple | dict):
        items = value.values() if isinstance(value, Mapping) else value
        first = next(iter(items), None)
        holds_code = callable(first) or isinstance(first, (Dataset, np.random.Generator))
        return [*(items if holds_code or len(items) <= _MOST_ITEMS else ()), kind]
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is FunctionType:
        return _reached_by(value)
    if issubclass(kind, type):
        members = [pair for base in value.__mro__ for pair in vars(base).items()]
        held = (*_GENERATORS, np.random.Generator)
        return [x for name, x in members if name in _ENTRIES or issubclass(type(x), held)]
    return [*getattr(value, "__dict__", {}).values(), kind]


def _reached_by(function: FunctionType) -> list[Any]:
    names = function.__code__.co_names
    found = [*map(function.__globals__.get, names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    return found

"""Taking back what a training step keeps for later: running totals, lists of losses, metrics.

A hook would log them at the end of the epoch, or a checkpoint would save them. Even their number
tells how many records were drawn.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.privacy.containers import Opaque
from eachgrad.privacy.hosted.withheld import Withheld

_DEEPEST = 3
_MOST_ENTRIES = 512  # A larger collection holds data, such as a vocabulary.
_FRAMEWORKS = ("builtins", "torch", "transformers", "accelerate", "lightning", "eachgrad")
_ABSENT = object()
_METRIC = Withheld("a metric of the training batches")


class KeptValues:
    """An object's attributes before a training step, down through lists, dicts and objects."""

    def __init__(self, holder: object) -> None:
        self._own = vars(holder)
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[str, Any, int, list[Any]]] = []
        self._versions: dict[int, int] = {}
        self._note("self", self._own, _DEEPEST)

    def _note(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if not (value.ndim or value.is_inference()):
                self._versions[id(value)] = internals.version(value)
        elif isinstance(value, list | deque):
            start = max(0, len(value) - _MOST_ENTRIES) if isinstance(value, list) else 0
            self._lists.append((path, value, start, _entries_from(start, value)))
        elif isinstance(value, dict):
            if depth and (len(value) <= _MOST_ENTRIES or value is self._own):
                self._tables.append((path, value, dict(value)))
                for key, item in value.items():
                    if key not in internals.MODULE_ATTRIBUTES:
                        self._note(f"{path}.{key}", item, depth - 1)
        elif type(value).__module__.partition(".")[0] not in _FRAMEWORKS and not isinstance(
            value, nn.Module | Opaque | type
        ):
            self._note(path, getattr(value, "__dict__", None), depth)

    def take_back(self) -> list[str]:
        """Undo every change, and name them. A total, or a list's new entry, is left withheld."""
        names = []
        for path, table, before in self._tables:
            for key in [*before, *(key for key in table if key not in before)]:
                old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
                is_written = (
                    id(old) in self._versions and internals.version(old) != self._versions[id(old)]
                )
                if (new is old and not is_written) or key in internals.MODULE_ATTRIBUTES:
                    continue
                # A new key may be a record's name.
                names.append(path if old is _ABSENT and table is not self._own else f"{path}.{key}")
                is_total = isinstance(old, Number) or id(old) in self._versions
                if is_total or (old is _ABSENT and table is self._own):
                    table[key] = before[key] = _written_in_a_step(names[-1])
                elif old is _ABSENT:
                    del table[key]
                else:
                    table[key] = old
        for path, entries, start, last in self._lists:
            if list(map(id, _entries_from(start, entries))) != list(map(id, last)):
                names.append(path)
                while len(entries) > start:
                    entries.pop()
                if not (last and isinstance(last[-1], Withheld)):  # An empty list has no mean.
                    last.append(_written_in_a_step(path))
                entries.extend(last)
        return names


def _entries_from(start: int, entries: Any) -> list[Any]:
    return list(entries[start:] if start else entries)


def _written_in_a_step(name: str) -> Withheld:
    return Withheld(f"{name}, written during a training step")


@contextmanager
def replaced(tables: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Within the block, each object has this value for its attribute of this name."""
    before = []
    try:
        for holder, name, value in tables:
            before.append((vars(holder), name, vars(holder).get(name, _ABSENT)))
            vars(holder)[name] = value
        yield
    finally:
        for table, name, value in reversed(before):
            table[name] = value
            if value is _ABSENT:
                del table[name]


def idle_metrics(
    modules: Iterable[nn.Module], is_needed: Callable[[], bool]
) -> Iterator[tuple[object, str, Any]]:
    """For ``replaced``: torchmetrics' metrics keep nothing. One that is a loss still gives it."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    for metric in (module for module in modules if isinstance(module, kind)):
        yield metric, "forward", partial(_measure, metric, is_needed)
        yield metric, "update", partial(_measure, metric, lambda: False)


def _measure(metric: Any, is_needed: Callable[[], bool], *args: Any, **kwargs: Any) -> Any:
    if not metric.update_called:
        metric._computed = _METRIC  # What compute() returns until the next update or reset.
    if not (metric.is_differentiable and is_needed() and torch.is_grad_enabled()):
        return _METRIC
    with replaced([(metric, "forward", None), (metric, "_compiled_call_impl", None)]):
        fresh = copy.deepcopy(metric)
    return type(fresh).forward(fresh, *args, **kwargs)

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
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.privacy.containers import Opaque
from eachgrad.privacy.hosted.withheld import Withheld

_DEEPEST = 3
_MOST_ENTRIES = 512  # A larger collection holds data, such as a vocabulary.
_MOST_BYTES = 1 << 20  # So does a larger array.
_MOST_WALKED = 16  # Entries of a list.
_PLAIN = (int, float, str, type(None))
_FRAMEWORKS = ("builtins", "torch", "transformers", "accelerate", "lightning", "eachgrad")
_ABSENT = object()
_METRIC = Withheld("a metric of the training batches")


class KeptValues:
    """What an object and its modules hold before a training step, down through containers.

    A module's own attributes may be caches, so only its floats count as totals.
    """

    def __init__(self, holder: object, model: nn.Module) -> None:
        self._own = vars(holder)
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any], bool]] = []
        self._lists: list[tuple[str, Any, int, list[Any]]] = []
        self._sets: list[tuple[str, set[Any], set[Any]]] = []
        self._contents: dict[int, Any] = {}  # A tensor's version, or a copy of an array.
        self._seen = {id(holder)}
        self.modules: list[nn.Module] = [holder] if isinstance(holder, nn.Module) else []
        self._note_table("self", self._own, _DEEPEST)
        self._note("model", model, 0)
        for module in self.modules:  # It grows.
            for child in internals.own_children(module).values():
                self._note("", child, 0)
            if module is not holder:
                self._note_module(module)

    def _note(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self.modules.append(value)
        elif isinstance(value, Tensor):
            if not (isinstance(value, nn.Parameter) or value.is_inference()):
                self._contents[id(value)] = internals.version(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_BYTES:
                self._contents[id(value)] = value.tobytes()
        elif isinstance(value, list | deque):
            start = max(0, len(value) - _MOST_ENTRIES) if isinstance(value, list) else 0
            self._lists.append((path, value, start, entries := _entries_from(start, value)))
            for entry in entries if depth and len(entries) <= _MOST_WALKED else ():
                self._note(f"{path}[...]", entry, depth - 1)
        elif isinstance(value, set):
            if len(value) <= _MOST_ENTRIES:
                self._sets.append((path, value, set(value)))
        elif isinstance(value, dict):
            if depth and len(value) <= _MOST_ENTRIES:
                self._note_table(path, value, depth)
        elif type(value).__module__.partition(".")[0] not in _FRAMEWORKS and not isinstance(
            value, Opaque | type
        ):
            _let_aggregate_nothing(value)
            self._note(path, getattr(value, "__dict__", None), depth)

    def _note_table(self, path: str, table: dict[Any, Any], depth: int) -> None:
        before = self._entries(table)
        self._tables.append((path, table, before, False))
        for key, item in before.items():
            if not isinstance(item, _PLAIN):
                self._note(f"{path}.{key}", item, depth - 1)

    def _entries(self, table: dict[Any, Any]) -> dict[Any, Any]:
        if table is not self._own:
            return dict(table)
        return {key: x for key, x in table.items() if key not in internals.MODULE_ATTRIBUTES}

    def _note_module(self, module: nn.Module) -> None:
        table, path, totals = vars(module), type(module).__name__, {}
        for key in table.keys() - internals.MODULE_ATTRIBUTES:
            if not isinstance(item := table[key], _PLAIN):
                self._note(f"{path}.{key}", item, _DEEPEST - 1)
            if type(item) is float or id(item) in self._contents:
                totals[key] = item
        if totals:
            self._tables.append((path, table, totals, True))

    def _is_written(self, value: Any) -> bool:
        if id(value) not in self._contents:
            return False
        now = internals.version(value) if isinstance(value, Tensor) else value.tobytes()
        return bool(now != self._contents[id(value)])

    def take_back(self) -> list[str]:
        """Undo every change, and name them. A total, or a list's new entry, is left withheld."""
        return [*self._from_tables(), *self._from_lists(), *self._from_sets()]

    def _from_tables(self) -> Iterator[str]:
        for path, table, before, is_a_modules in self._tables:
            is_same = len(table) == len(before) and all(map(is_, table.values(), before.values()))
            if is_same and self._contents.keys().isdisjoint(map(id, before.values())):
                continue
            for key in [*before] if is_a_modules else before | self._entries(table):
                old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
                is_cache = is_a_modules and not isinstance(old, float)
                if (new is old or is_cache) and not self._is_written(old):
                    continue
                # A new key may be a record's name.
                name = path if old is _ABSENT and table is not self._own else f"{path}.{key}"
                is_total = isinstance(old, Number) or id(old) in self._contents
                if is_total or (old is _ABSENT and table is self._own):
                    table[key] = before[key] = _written_in_a_step(name)
                elif old is _ABSENT:
                    del table[key]
                else:
                    table[key] = old
                yield name

    def _from_lists(self) -> Iterator[str]:
        for path, entries, start, last in self._lists:
            written = [n for n, entry in enumerate(last[:_MOST_WALKED]) if self._is_written(entry)]
            if written or list(map(id, _entries_from(start, entries))) != list(map(id, last)):
                while len(entries) > start:
                    entries.pop()
                for n in written:
                    last[n] = _written_in_a_step(path)
                if not (written or (last and isinstance(last[-1], Withheld))):
                    last.append(_written_in_a_step(path))  # An empty list has no mean.
                entries.extend(last)
                yield path

    def _from_sets(self) -> Iterator[str]:
        for path, members, before in self._sets:
            if members != before:
                members.clear()
                members.update(before)
                yield path


def _let_aggregate_nothing(value: Any) -> None:
    """MONAI's metrics raise once their entries have been taken back."""
    kind = getattr(sys.modules.get("monai.metrics.metric"), "Cumulative", ())
    if isinstance(value, kind):
        vars(value).setdefault("aggregate", partial(_aggregate, value))


def _aggregate(metric: Any, *args: Any, **kwargs: Any) -> Any:
    return type(metric).aggregate(metric, *args, **kwargs) if len(metric) else _METRIC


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

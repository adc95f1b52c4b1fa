"""Running a tape again on other records, so that the user's loop is a program like any other.

A tape holds the numbers that Python computed from the batch's sizes, and cannot tell them from
constants that happen to be equal. So there are a few readings of it, the likeliest first.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy.containers import is_plain_list, leaves, mapped
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.loop import source
from eachgrad.privacy.loop.model_call import ModelCall
from eachgrad.privacy.loop.tape import Call, Kind, Ref, Tape, numbers_in, unrepeatable

_ARITHMETIC = re.compile(r"_*[ir]?(true_?|floor_?)?(div|mul|add|sub|pow)")
_SHAPING = re.compile(
    r"view|reshape|expand|repeat|tile|broadcast|zeros|ones|full|empty|rand|arange|linspace|eye|"
    r"narrow|split|unflatten|item__|interpolate|pad"
)
_MAKING = ("tensor", "as_tensor", "asarray", "new_tensor")
_MOST_AMBIGUOUS = 5


class _Reading(NamedTuple):
    """Which of the numbers that equal a size are taken for that size."""

    in_shapes: slice  # Among the candidates in one call's shape. Arithmetic takes all.
    literals: bool = False  # Those written out in the source too.
    unread: bool = False  # The number of records, though the loop never asked for it.


_ALL = slice(None)
_READINGS = [_Reading(_ALL), _Reading(slice(1)), _Reading(slice(0)), _Reading(slice(1), True)]


class _Absent:
    """A value of a record that is not in this batch, from a loop over the records."""


@dataclass(frozen=True)
class TapeProgram:
    tape: Tape
    trail: Trail
    collecting: Callable[[], AbstractContextManager[list[ModelCall]]]
    losses: Callable[[ModelCall, int], Tensor]
    description: str
    has_noise: bool

    @property
    def most_records(self) -> int:
        return self.tape.records

    def variants(self) -> Iterator[Callable[[Any, int], Tensor]]:
        calls = self.tape.leading_to(Kind.BACKWARD, Kind.SIZE)
        # Without noise nothing is promised, so a constant may stand for the batch's size.
        for reading in _READINGS if self.has_noise else [*_READINGS, _Reading(_ALL, True, True)]:
            yield partial(self._record_losses, calls, reading)

    def _record_losses(
        self, calls: list[Call], reading: _Reading, batch: Any, records: int
    ) -> Tensor:
        log = self.trail.log
        details = log.details
        with self.collecting() as made, ExitStack() as stack:
            stack.callback(setattr, self.trail, "recorded_line", None)
            replay = _Replay(self.tape, self.trail, reading, batch, records, made)
            for call in calls:
                self.trail.recorded_line = None if call.kind is Kind.MODEL else call.line
                # From here on, numbers rightly follow the batch, and an error must not blame them.
                log.details = None if call.kind is Kind.BACKWARD else log.details
                replay.run(call)
        reached = [model_call for model_call in made if model_call.cotangents]
        if len(reached) != 1:
            raise unrepeatable(calls[-1], EachgradError("the loss no longer came from the model"))
        losses = self.losses(reached[0], records)
        log.details = details
        return losses


class _Replay:
    def __init__(
        self,
        tape: Tape,
        trail: Trail,
        reading: _Reading,
        batch: Any,
        records: int,
        made: list[ModelCall],
    ) -> None:
        self._trail, self._reading, self._made = trail, reading, made
        self._before, self._now = tape.records, records
        found = leaves(batch)
        self._values: dict[object, Any] = dict(zip(tape.batch, found, strict=False))
        self._has_lists = not all(isinstance(leaf, Tensor) for leaf in found)
        self._read: dict[tuple[int, int], None] = {}  # Each size as it was, and as it is now.
        self._sizes: dict[float, list[int]] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        if self._has_lists or reading.unread:  # The length of a list in the batch is read unseen.
            self._note_sizes([tape.records], [records])

    def run(self, call: Call) -> None:
        result = self._first_that_runs(call)
        if isinstance(result, Tensor) and not result.numel() and self._picks_an_absent_record(call):
            result = _Absent
        if call.kind is Kind.SIZE and result is not _Absent:
            self._note_sizes(numbers_in(call.sizes), numbers_in(result))
        self._values.update(zip(call.results, leaves(result), strict=False))

    def _first_that_runs(self, call: Call) -> Any:
        errors = []
        for chosen in self._choices(call):
            try:
                return self._result(call, chosen)
            except EachgradError:
                raise
            except Exception as error:
                errors.append(error)
        is_absent = isinstance(errors[0], IndexError) and self._picks_an_absent_record(call)
        if is_absent or call.kind is Kind.SIZE:
            return _Absent
        raise unrepeatable(call, errors[0]) from errors[0]

    def _choices(self, call: Call) -> Iterator[Sequence[int]]:
        """Which of the call's numbers, by their places, to change: the reading's, then others."""
        is_arithmetic = _ARITHMETIC.match(call.name)
        if not (is_arithmetic or _SHAPING.search(call.name) or call.kind is Kind.MODEL):
            yield ()
            return
        numbers = numbers_in(call.arguments)
        equal = [place for place, number in enumerate(numbers) if self._resized(number) != number]
        literals = () if self._reading.literals else source.literals(call.line)
        likely = [place for place in equal if numbers[place] not in literals]
        yield likely[_ALL if is_arithmetic else self._reading.in_shapes]
        for count in range(0 if is_arithmetic else len(equal[:_MOST_AMBIGUOUS]) + 1):
            yield from combinations(equal[:_MOST_AMBIGUOUS], count)

    def _note_sizes(self, old: list[int], new: list[int]) -> None:
        """Python may go on to multiply sizes, or to drop a sequence's last position."""
        if self._shapes.get(tuple(old)) == tuple(new):
            return
        self._shapes[tuple(old)] = tuple(new)
        pairs = list(zip(old, new, strict=False))
        pairs += [
            (a - 1, b - 1) for a, b in pairs if b != a > 2 and (a, b) != (self._before, self._now)
        ]
        self._read.update(dict.fromkeys(pairs))
        factors = [*combinations(self._read, 1), *combinations(self._read, 2)]
        for count in range(2, min(len(old), _MOST_AMBIGUOUS) + 1):
            factors += combinations(zip(old, new, strict=False), count)
        for a, b in (map(math.prod, zip(*some, strict=True)) for some in factors):
            if a != b and b not in self._sizes.setdefault(a, []):
                self._sizes[a].append(b)

    def _resized(self, number: Any, earlier: int = 0) -> Any:
        """Two sizes may have been equal. A call that has both has them in the order of reading."""
        if number in self._sizes:
            return type(number)(self._sizes[number][: earlier + 1][-1])
        inverses = (
            1 / new[0] for old, new in self._sizes.items() if old and new[0] and number == 1 / old
        )
        return next(inverses, number)

    def _picks_an_absent_record(self, call: Call) -> bool:
        picks = call.name in ("__getitem__", "__setitem__", "select")
        return picks and any(self._now <= n < self._before for n in numbers_in(call.arguments))

    def _result(self, call: Call, chosen: Sequence[int]) -> Any:
        met: list[Any] = []

        def renumbered(value: Any) -> Any:
            if not isinstance(value, int | float) or isinstance(value, bool):
                return value
            met.append(value)
            return self._resized(value, met.count(value) - 1) if len(met) - 1 in chosen else value

        args, kwargs = call.arguments
        args = list(map(self._with_rows, args)) if call.name in _MAKING else args
        args, kwargs = mapped(partial(self._argument, call, renumbered), (args, kwargs))
        args = list(map(_present, args))
        if any(leaf is _Absent for leaf in leaves((args, kwargs))):
            others = [arg for arg in args if isinstance(arg, Tensor)]
            return others[0] if "add" in call.name and others else _Absent
        if call.kind is Kind.BACKWARD:  # No gradient may pile up in the user's own tensors.
            kwargs = kwargs | {"inputs": [made.anchor for made in self._made], "retain_graph": True}
        with torch.set_grad_enabled(call.mode.records_graph), torch.autocast(*call.mode.autocast):
            return call.function(*args, **kwargs)

    def _with_rows(self, data: Any) -> Any:
        """Python's draws for each record become the first one's. The batch's own data could not."""
        is_array = isinstance(data, np.ndarray | Tensor) and data.ndim > 0
        has_rows = (is_array or isinstance(data, list | tuple)) and len(data) == self._before
        if not has_rows or self._has_lists or self._reading.in_shapes == slice(0):
            return data
        return data[[0] * self._now] if is_array else [data[0]] * self._now

    def _argument(self, call: Call, renumbered: Callable[[Any], Any], value: Any) -> Any:
        if isinstance(value, Ref):
            return self._values.get(value, _Absent)
        if isinstance(value, Tensor):
            if self._trail.is_untraced(value):  # From NumPy, or from one of the old constructors.
                self._values.setdefault(id(value), self._with_rows(value))
            if call.written == id(value) and not value.requires_grad:
                self._values.setdefault(id(value), value.clone())
            return self._values.get(id(value), value)
        if isinstance(value, slice):
            new = slice(renumbered(value.start), renumbered(value.stop), value.step)
            is_one_row = isinstance(value.start, int) and value.stop == value.start + 1
            return value if is_one_row else new
        if not is_plain_list(value):
            return renumbered(value)
        items = list(map(renumbered, value))
        if isinstance(value, torch.Size):
            return torch.Size(self._shapes.get(tuple(value), items))
        is_for_each_record = len(value) == self._before and len(set(value)) == 1
        return type(value)(
            items[:1] * self._now if is_for_each_record and call.kind is Kind.MODEL else items
        )


def _present(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(item is _Absent for item in value):
        return [item for item in value if item is not _Absent] or _Absent
    return value

"""Running a tape again on other records, so that the user's loop is a program like any other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy.containers import is_plain_list, leaves, mapped
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.loop import numbers
from eachgrad.privacy.loop.model_call import ModelCall
from eachgrad.privacy.loop.numbers import Constants, Interpretation, NumberPlace, SizeMap
from eachgrad.privacy.loop.tape import (
    CallKind,
    Ref,
    Tape,
    TapedCall,
    numbers_in,
    totals_of,
    unrepeatable,
)

_MAKING = ("tensor", "as_tensor", "asarray", "new_tensor")
_MOST_RETRIED = 5  # Numbers in one call, whose every choice is tried if the call fails.
_ROWS = -1  # In place of a number's place: whether the call's data has a row for each record.


class _Absent:
    """A value of a record that is not in this batch, from a loop over the records."""


@dataclass(frozen=True)
class TapeProgram:
    tape: Tape
    trail: Trail
    constants: Constants
    collecting: Callable[[], AbstractContextManager[list[ModelCall]]]
    losses: Callable[[ModelCall, int], Tensor]
    description: str
    has_noise: bool
    has_drawn: Callable[[], bool]  # Whether the loop has used Python's generators.
    doubtful: list[NumberPlace] = field(default_factory=list)

    @property
    def most_records(self) -> int:
        return self.tape.records

    def variants(self) -> Iterator[Callable[[Any, int], Tensor]]:
        calls = self.tape.leading_to(CallKind.BACKWARD, CallKind.SIZE)
        for interpretation in numbers.interpretations(self.doubtful, self.has_noise):
            yield partial(self._record_losses, calls, interpretation)

    def _record_losses(
        self, calls: list[TapedCall], interpretation: Interpretation, batch: Any, records: int
    ) -> Tensor:
        log = self.trail.log
        details = log.details
        with self.collecting() as made, ExitStack() as stack:
            stack.callback(setattr, self.trail, "recorded_line", None)
            replay = _TapeRun(self, interpretation, batch, records, made)
            for call in calls:
                self.trail.recorded_line = None if call.kind is CallKind.MODEL else call.line
                # From here on, numbers rightly follow the batch, and an error must not blame them.
                log.details = None if call.kind is CallKind.BACKWARD else log.details
                replay.run(call)
        reached = [model_call for model_call in made if model_call.cotangents]
        if len(reached) != 1:
            raise unrepeatable(calls[-1], EachgradError("the loss no longer came from the model"))
        losses = self.losses(reached[0], records)
        log.details = details
        return losses


class _TapeRun:
    def __init__(
        self,
        program: TapeProgram,
        interpretation: Interpretation,
        batch: Any,
        records: int,
        made: list[ModelCall],
    ) -> None:
        tape, found = program.tape, leaves(batch)
        self._program, self._interpretation, self._made = program, interpretation, made
        self._before, self._now = tape.records, records
        self._values: dict[object, Any] = dict(zip(tape.batch, found, strict=False))
        self._has_lists = not all(isinstance(leaf, Tensor) for leaf in found)
        self._sizes = SizeMap(tape.records, records, interpretation.multiples)
        # Python reads a list's length unseen, and TorchScript a tensor's.
        if self._has_lists or interpretation.unread or tape.has_operators:
            self._sizes.note_shape([tape.records], [records])
        for old, new in zip(tape.totals, totals_of(batch), strict=False):
            if old not in (0, 1):
                self._sizes.note(old, new)

    def run(self, call: TapedCall) -> None:
        result = self._first_that_runs(call)
        if isinstance(result, Tensor) and not result.numel() and self._picks_an_absent_record(call):
            result = _Absent
        if call.kind is CallKind.SIZE and result is not _Absent:
            self._sizes.note_shape(numbers_in(call.sizes), numbers_in(result))
        self._values.update(zip(call.results, leaves(result), strict=False))

    def _first_that_runs(self, call: TapedCall) -> Any:
        errors = []
        for chosen in self._choices(call):
            try:
                return self._result(call, chosen)
            except EachgradError:
                raise
            except Exception as error:
                errors.append(error)
        is_absent = isinstance(errors[0], IndexError) and self._picks_an_absent_record(call)
        if is_absent or call.kind is CallKind.SIZE:
            return _Absent
        raise unrepeatable(call, errors[0]) from errors[0]

    def _choices(self, call: TapedCall) -> Iterator[Sequence[int]]:
        """Which of the call's numbers, by their places, to change: the likeliest first."""
        given = numbers_in(call.arguments) if numbers.may_hold_sizes(call) else []
        equal = [place for place, x in enumerate(given) if self._sizes.resized(x) != x]
        is_arithmetic, chosen = numbers.is_arithmetic(call), []
        for place in equal:
            is_constant = self._program.constants.has(call, place, given[place])
            # Any other number in arithmetic is the size: to doubt it would let x / len(x) pass.
            is_flipped = (is_constant or not is_arithmetic) and self._is_flipped(call, place)
            chosen += [place] if is_constant == is_flipped else []
        yield chosen
        for count in range(0 if is_arithmetic else len(equal[:_MOST_RETRIED]) + 1):
            yield from combinations(equal[:_MOST_RETRIED], count)

    def _is_flipped(self, call: TapedCall, place: int) -> bool:
        if (call, place) not in self._program.doubtful:
            self._program.doubtful.append((call, place))
        return (call, place) in self._interpretation.flipped

    def _picks_an_absent_record(self, call: TapedCall) -> bool:
        picks = call.name in ("__getitem__", "__setitem__", "select")
        return picks and any(self._now <= n < self._before for n in numbers_in(call.arguments))

    def _result(self, call: TapedCall, chosen: Sequence[int]) -> Any:
        met: list[Any] = []

        def renumbered(value: Any) -> Any:
            if not isinstance(value, int | float) or isinstance(value, bool):
                return value
            met.append(value)
            return (
                self._sizes.resized(value, met.count(value) - 1)
                if len(met) - 1 in chosen
                else value
            )

        args, kwargs = call.arguments
        args = [self._with_rows(call, arg) for arg in args] if call.name in _MAKING else args
        args, kwargs = mapped(partial(self._argument, call, renumbered), (args, kwargs))
        args = list(map(_present, args))
        if any(leaf is _Absent for leaf in leaves((args, kwargs))):
            others = [arg for arg in args if isinstance(arg, Tensor)]
            return others[0] if "add" in call.name and others else _Absent
        if call.kind is CallKind.BACKWARD:  # No gradient may pile up in the user's own tensors.
            kwargs = kwargs | {"inputs": [made.anchor for made in self._made], "retain_graph": True}
        with torch.set_grad_enabled(call.mode.records_graph), torch.autocast(*call.mode.autocast):
            return call.function(*args, **kwargs)

    def _with_rows(self, call: TapedCall, data: Any) -> Any:
        """Python's draws for each record become the first one's. The batch's own data could not."""
        is_array = isinstance(data, np.ndarray | Tensor) and data.ndim > 0
        if not (is_array or isinstance(data, list | tuple)) or len(data) != self._before:
            return data
        is_drawn = is_array and "float" in str(data.dtype) and self._program.has_drawn()
        if (self._has_lists and not is_drawn) or self._is_flipped(call, _ROWS):
            return data
        return data[[0] * self._now] if is_array else [data[0]] * self._now

    def _argument(self, call: TapedCall, renumbered: Callable[[Any], Any], value: Any) -> Any:
        if isinstance(value, Ref):
            return self._values.get(value, _Absent)
        if isinstance(value, Tensor):
            if self._program.trail.is_untraced(value):  # From NumPy, or an old constructor.
                self._values.setdefault(id(value), self._with_rows(call, value))
            if call.written == id(value) and not value.requires_grad:
                self._values.setdefault(id(value), value.clone())
            return self._values.get(id(value), value)
        if call.name.endswith("item__") and _counts_up_to(self._before, value):
            return list(range(self._now))
        if isinstance(value, slice):
            new = slice(renumbered(value.start), renumbered(value.stop), value.step)
            is_one_row = isinstance(value.start, int) and value.stop == value.start + 1
            return value if is_one_row else new
        if not is_plain_list(value):
            return renumbered(value)
        items = list(map(renumbered, value))
        if isinstance(value, torch.Size):
            return torch.Size(self._sizes.shapes.get(tuple(value), items))
        is_for_each_record = len(value) == self._before and len(set(value)) == 1
        return type(value)(
            items[:1] * self._now if is_for_each_record and call.kind is CallKind.MODEL else items
        )


def _counts_up_to(end: int, value: Any) -> bool:
    is_vector = isinstance(value, range | list) or (
        isinstance(value, np.ndarray) and value.ndim == 1
    )
    return is_vector and len(value) == end > 1 and list(value) == list(range(end))


def _present(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(item is _Absent for item in value):
        return [item for item in value if item is not _Absent] or _Absent
    return value

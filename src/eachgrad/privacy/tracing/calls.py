"""Calls of torch's operators as plain values, which can be compared, kept and run again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eachgrad.privacy.flow.places import Place


class Slot(NamedTuple):
    """A tensor of a pass. They are numbered as they appear."""

    number: int


class FloatText(NamedTuple):
    """A float, as text, so that NaN equals itself, and 1.0 does not equal 1."""

    text: str


class SameArgument(NamedTuple):
    """A result that is the call's own argument, by its place among the tensors."""

    place: int


class TensorOutline(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorOutline":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


INPUT = "input"  # In place of an operator: a tensor comes in. The argument is its outline.
UNRECORDED = "unrecorded"  # A call that ran at once, but that a checkpoint will repeat.
END = "end"  # A stretch of calls ends. The arguments say all else that its results depend on.


class OperatorCall(NamedTuple):
    func: Any
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...] = ()

    def slots(self) -> Iterator[int]:
        return _slots_in((self.args, self.kwargs))

    def with_values(self, change: Callable[[Any], Any]) -> "OperatorCall":
        """With ``change`` applied to each slot and number."""
        return OperatorCall(self.func, *_changed((self.args, self.kwargs), change))

    def arguments(self, values: dict[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def thawed(value: Any) -> Any:
            if isinstance(value, Slot):
                return values[value.number]
            return float(value.text) if isinstance(value, FloatText) else value

        _, args, kwargs = self.with_values(thawed)
        return args, dict(kwargs)


def _slots_in(value: Any) -> Iterator[int]:
    if isinstance(value, Slot):
        yield value.number
    elif type(value) is tuple:
        for item in value:
            yield from _slots_in(item)


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    return tuple(_changed(x, change) for x in value) if type(value) is tuple else change(value)


class RecordedCall(NamedTuple):
    """A call, and what it gave. Each ``TensorOutline`` among its results takes the next slot."""

    call: OperatorCall
    first_slot: int
    results: tuple[Any, ...] = ()
    sequence: type | None = None  # Of the results, unless there is just one.
    is_view: bool = False
    has_effect: bool = False  # It writes, or moves a generator on.
    faster: OperatorCall | None = None  # What the compiler is given in place of the call.
    place: Place | None = None  # Only for a call with a float, which may differ another time.

    def new_slots(self) -> Iterator[tuple[int, int]]:
        """Each one's number, and its place among the results."""
        places = (n for n, result in enumerate(self.results) if isinstance(result, TensorOutline))
        return enumerate(places, self.first_slot)


def run(lines: Sequence[RecordedCall], values: dict[int, Tensor]) -> None:
    """Add the results of these lines to ``values``."""
    for line in lines:
        args, kwargs = line.call.arguments(values)
        result = line.call.func(*args, **kwargs)
        for slot, place in line.new_slots():
            values[slot] = result if line.sequence is None else result[place]


def outlines(lines: Sequence[RecordedCall]) -> dict[int, TensorOutline]:
    found: dict[int, Any] = {}
    for line in lines:
        found.update({slot: line.results[place] for slot, place in line.new_slots()})
        if line.call.func == INPUT:
            found[line.first_slot] = line.call.args[0]
    return found


def needed(
    lines: Sequence[RecordedCall], wanted: Sequence[int]
) -> tuple[list[RecordedCall], list[int]]:
    """The lines behind the wanted slots, and the slots that they need from elsewhere."""
    kept, missing = [], set(wanted)
    for line in reversed(lines):
        made = {slot for slot, _ in line.new_slots()}
        if line.has_effect or not made.isdisjoint(missing):
            kept.append(line)
            missing -= made
            missing.update(line.call.slots())
    return kept[::-1], sorted(missing)

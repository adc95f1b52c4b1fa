"""Recording the calls of one pass, or putting them off while they match a pass that is known."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.privacy.flow.operation import Operator, operator_of, tensors_among
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.shadows import fills_its_storage
from eachgrad.privacy.tracing import calls, tuning
from eachgrad.privacy.tracing.calls import (
    END,
    INPUT,
    UNRECORDED,
    FloatText,
    OperatorCall,
    RecordedCall,
    SameArgument,
    Slot,
    TensorOutline,
)
from eachgrad.privacy.tracing.known import KnownCall, KnownPasses
from eachgrad.privacy.tracing.slots import Slots, hollow, on, viewable

aten = torch.ops.aten

_PLAIN = (int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Untraceable(Exception):
    """It never leaves this package. The text is the reason."""


@contextmanager
def as_recorded() -> Iterator[None]:
    """Calls are recorded below autograd and autocast."""
    with torch.no_grad(), internals.no_autocast():
        yield


@contextmanager
def unseen() -> Iterator[None]:
    """For a trace's own work in the middle of a pass."""
    with internals.no_function_modes(), internals.no_dispatch_modes(), as_recorded():
        yield


class Recording:
    """While ``known`` is set, results are hollow. At the first surprise, ``catch_up`` fills them.

    ``is_by_image`` tells whether each slice of a tensor's first dimension is of one record.
    """

    def __init__(self, passes: KnownPasses, records: int, is_by_image: tuning.ByImage) -> None:
        self.known: KnownCall | None = passes.start()
        self.records, self._passes = records, passes
        self.reason: str | None = None  # Once there is one, nothing more is recorded.
        self.lines: list[RecordedCall] = []
        self.slots = Slots()
        self.values: dict[int, Tensor] = {}  # The inputs, and what earlier stretches have left.
        self.start = 0  # The first line of this stretch.
        self.is_backward = False  # If so, every call is recorded, and nothing new may come in.
        self._foreign: list[tuple[Tensor, Tensor]] = []
        self._is_by_image = is_by_image

    def give_up(self, reason: str, name: str | None = None) -> None:
        """Run what was put off, and everything from now on at once."""
        if self.reason is None:
            self.catch_up()
            place = "" if name is None or self.is_backward else f" ({Place.here(name)})"
            self.reason, self.values = reason + place, {}

    def catch_up(self) -> None:
        if self.known is None:
            return
        self.known, alive = None, self.unfilled()
        with unseen():
            values = dict(self.values)
            calls.run(calls.needed(self.pending(), list(alive))[0], values)
            for root, (storage, outline) in alive.items():
                on(storage, outline).copy_(values.pop(root))

    def unfilled(self) -> dict[int, tuple[Any, TensorOutline]]:
        """The storages of this stretch that something still holds."""
        return {root: x for root, x in self.slots.alive().items() if root not in self.values}

    def pending(self) -> list[RecordedCall]:
        """The lines of this stretch, after the views that earlier ones took."""
        views = [line for line in self.lines[: self.start] if line.is_view]
        return views + [x for x in self.lines[self.start :] if x.call.func not in (INPUT, END)]

    def call(self, func: Any, *args: Any) -> Any:
        operator = operator_of(func)
        return self.record(operator, args, {}, tensors_among(args))

    def record(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        func, reshapes = operator.func, operator.is_view and bool(operator.writes)
        for tensor in () if reshapes else operator.written(args, kwargs):
            if not self.slots.is_computed(tensor):
                self._take_over(tensor)
        if reshapes and not self.slots.is_computed(args[0]):
            raise Untraceable("a tensor changes after the model has read it")
        recorded = _as_view(operator) if reshapes else func
        call = OperatorCall(recorded, self._frozen(args), self._frozen(kwargs.items()))
        line = self.advance(call)
        if line is None:
            result = func(*args, **kwargs)
            line = self._line(operator, call, args, [] if reshapes else tensors, result)
        elif line.is_view:
            with viewable(args[0]):
                result = func(*args, **kwargs)
        else:
            found = [_stand_in(outline, tensors) for outline in line.results]
            result = found[0] if line.sequence is None else line.sequence(found)
        self.lines.append(line)
        for _, place in line.new_slots():
            self.slots.add(result if line.sequence is None else result[place], True)
        return result

    def _line(
        self, operator: Operator, call: OperatorCall, args: Any, tensors: list[Tensor], result: Any
    ) -> RecordedCall:
        sequence = type(result) if isinstance(result, tuple | list) else None
        results: list[Any] = []
        for value in [result] if sequence is None else result:
            same = [n for n, tensor in enumerate(tensors) if tensor is value]
            if same or not isinstance(value, Tensor):
                results.append(SameArgument(same[0]) if same else value)
                continue
            is_fresh = self.slots.memory(value) is None and not value.storage_offset()
            if not (operator.is_view or is_fresh) or value.layout is not torch.strided:
                self.give_up("an operator's result is sparse, or shares memory", operator.name)
                return RecordedCall(call, self.slots.count)
            results.append(TensorOutline.of(value))
        has_float = any(type(x) is float for x in args) and not self.is_backward
        return RecordedCall(
            call,
            self.slots.count,
            tuple(results),
            sequence,
            operator.is_view,
            has_effect=not operator.is_view and bool(operator.writes or operator.is_random),
            faster=tuning.faster(call, args, result, self._is_by_image),
            place=Place.here(operator.name) if has_float else None,
        )

    def _take_over(self, tensor: Tensor) -> None:
        """The calls are about to write to a tensor that came in, so they start from a copy."""
        base = internals.root(tensor)
        is_own = fills_its_storage(base) and base.is_contiguous() and not base.requires_grad
        if self.slots.memory(base) is not None or not (is_own and base.numel()):
            raise Untraceable("the model writes to a tensor that it was given")
        self._adopt(OperatorCall(aten.clone.default, (Slot(self.slot(base.clone())),)), base, False)
        if base is not tensor:
            view = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            self._adopt(
                OperatorCall(aten.as_strided.default, (Slot(self.slot(base)), *view)), tensor, True
            )

    def _adopt(self, call: OperatorCall, result: Tensor, is_view: bool) -> None:
        self.advance(call)
        self.lines.append(
            RecordedCall(call, self.slots.count, (TensorOutline.of(result),), None, is_view)
        )
        self.slots.add(result, True)

    def note(self, func: Any, args: Any, kwargs: Any, name: Callable[[Tensor], Hashable]) -> None:
        """Match a call that runs at once. ``name`` tells its tensors apart."""
        call = OperatorCall(
            UNRECORDED, (func, self._frozen(args, name)), self._frozen(kwargs.items(), name)
        )
        self.match(call)

    def has_foreign_memory_changed(self) -> bool:
        with unseen():
            return not all(torch.equal(*pair) for pair in self._foreign)

    def match(self, call: OperatorCall) -> None:
        """Add a line that computes nothing, but that a known pass must have too."""
        self.lines.append(self.advance(call) or RecordedCall(call, self.slots.count))

    def advance(self, call: OperatorCall) -> RecordedCall | None:
        """The known line with this call. If there is none, what was put off is run."""
        if self.known is None:
            return None
        if (known := self.known.after.get(call)) is None:
            self._passes.foresee(self.lines, call, self.records)
            known = self.known.after.get(call)
        if known is None:
            self.catch_up()
            return None
        self.known = known
        return known.line

    def slot(self, tensor: Tensor) -> int:
        slot = self.slots.find(tensor)
        if slot is not None:
            return slot
        if self.is_backward or self.slots.is_computed(tensor):
            raise Untraceable("a tensor comes from outside the operators that were seen")
        call = OperatorCall(INPUT, (TensorOutline.of(tensor), isinstance(tensor, nn.Parameter)))
        self.match(call)
        slot = self.slots.add(tensor, False)
        self.values[slot] = tensor
        base = internals.root(tensor)
        if not (isinstance(base, nn.Parameter) or tensor.untyped_storage().resizable()):
            with unseen():  # NumPy may write to it before a call that was put off has read it.
                self.values[slot] = tensor.clone()
            self._foreign.append((tensor, self.values[slot]))
        return slot

    def _frozen(self, values: Iterable[Any], name: Callable[[Tensor], Any] | None = None) -> Any:
        found: list[Hashable] = []
        for value in values:
            if isinstance(value, _PLAIN):
                found.append(value)
            elif isinstance(value, Tensor):
                found.append(Slot(self.slot(value)) if name is None else name(value))
            elif isinstance(value, list | tuple):
                found.append(self._frozen(value, name))
            elif isinstance(value, float):
                found.append(FloatText(repr(float(value))))
            else:
                raise Untraceable(f"an operator is given a {type(value).__name__}")
        return tuple(found)


def _as_view(operator: Operator) -> Any:
    """``unsqueeze`` for ``unsqueeze_``, since the tensor then takes a new slot."""
    packet = getattr(aten, operator.name)
    overloads = (operator_of(getattr(packet, name)) for name in packet.overloads())
    return next(x.func for x in overloads if x.argument_names == operator.argument_names)


def _stand_in(result: Any, tensors: list[Tensor]) -> Any:
    if isinstance(result, TensorOutline):
        return hollow(result)
    return tensors[result.place] if isinstance(result, SameArgument) else result

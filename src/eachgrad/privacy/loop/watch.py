"""Following a loop that has no block to wrap: from each batch to its step, and a little beyond."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.privacy import refusals
from eachgrad.privacy.containers import leaves, tensors_in
from eachgrad.privacy.flow.log import Batch, Escape, PassLog
from eachgrad.privacy.flow.modes import FunctionMode, Handler, Modes
from eachgrad.privacy.flow.places import SourceLine, user_line
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.loop import loss_scaling, own_counts
from eachgrad.privacy.loop.batch_queue import BatchQueue, IssuedBatch
from eachgrad.privacy.loop.copies import Copies
from eachgrad.privacy.loop.tape import SIZE_READS, CallKind

_MOST_IDLE_CALLS = 256
_QUESTIONS = {
    Tensor.dim,
    Tensor.is_floating_point,
    *(getattr(Tensor, name).__get__ for name in ("ndim", "dtype", "device", "requires_grad")),
}


class LoopWatch(Trail):
    """A trail that also tapes the loop's own calls, and puts its modes on only while it must.

    While a batch waits for its step, every operator is followed. From a step to the next batch,
    only functions of marked tensors are, so that a running statistic is known when it comes back.
    Outside the loader's iterators, no mode is on: a waiting batch's tensors switch them on again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.queue = BatchQueue()
        self.is_taping = True
        self.is_in_for = False  # If so, the loader's iterator will be closed when the loop ends.
        self.reads: set[SourceLine] = set()  # Where the loop has read earlier batches' values.
        self.copies = Copies()
        self._idle_calls = 0
        self._between_steps = Modes(FunctionMode(self._run_between_steps))
        self._parked: dict[type[Tensor], type[Tensor]] = {}

    def settle(self, stays_on: bool) -> None:
        """Put on the modes that the loop needs now, if something is sure to take them off."""
        waiting = self.queue.open[0] if self.queue.open else None
        self.switch_off()
        self.is_taping, self._idle_calls = True, 0
        self.batch, self.log = (
            (waiting.followed.batch, waiting.followed.log) if waiting else (Batch(0), PassLog())
        )
        if stays_on:
            (self.modes if waiting else self._between_steps).switch(True)
        else:
            self._park()

    def switch_off(self) -> None:
        self.modes.switch(False)
        self._between_steps.switch(False)

    @contextmanager
    def not_taping(self) -> Iterator[None]:
        before, self.is_taping = self.is_taping, False
        try:
            yield
        finally:
            self.is_taping = before

    def issued_batch_of(self, values: list[Any]) -> IssuedBatch | None:
        """The one whose tape has any of these values."""
        return next((t for t in self.queue.open if any(map(t.tape.ref, values))), None)

    def run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.is_taping and self.queue.open):
            return self._run(func, args, kwargs)
        if internals.are_transforms_active():  # Its operators are taped instead.
            return self._run(func, args, kwargs)
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        return self._taped(self._run, func, args, kwargs)

    def run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One that no torch function has called comes from TorchScript, vmap or a constructor."""
        if "c10d" in getattr(func, "namespace", ""):
            self._note_message(func.__name__, tensors_in(args))
            return func(*args, **kwargs)
        if self.is_taping and self.queue.open and func is not torch.ops.aten.lift_fresh.default:
            return self._taped(super().run_operator, func, args, kwargs)
        return super().run_operator(func, args, kwargs)

    def _note_message(self, name: str, tensors: list[Tensor]) -> None:
        """Marks end at another rank, so what is sent before backward may come back in the loss."""
        sent = {entry.batch for entry in map(self.entry, tensors) if entry is not None}
        for issued in self.queue.open:
            is_early = not any(call.kind is CallKind.BACKWARD for call in issued.tape.calls)
            if is_early and issued.followed.batch in sent:
                issued.followed.notes.refusal = refusals.sent_to_other_ranks(self.here(name))

    def _taped(self, run: Handler, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = leaves((args, kwargs))
        issued = (len(self.queue.open) > 1 and self.issued_batch_of(values)) or self.queue.open[0]
        log = issued.followed.log
        before, (self.batch, self.log) = (self.batch, self.log), (issued.followed.batch, log)
        count, self.is_taping = len(log.escapes), False
        try:
            result = run(func, args, kwargs)
        finally:
            (self.batch, self.log), self.is_taping = before, True
        given = [value for value in values if isinstance(value, Tensor)]
        with internals.no_function_modes():
            entries = filter(None, map(self.entry, given))
            is_idle = all(entry.is_guess for entry in entries)
            kind = issued.tape.record(
                func, args, kwargs, given, result, log.escapes[count:], user_line
            )
        if kind is CallKind.TENSORS and func in (Tensor.mul, Tensor.__mul__):
            issued.tape.calls[-1].scaler = loss_scaling.calling_scaler()
        if kind is CallKind.PYTHON:  # The tape answers for these, since they cannot be run again.
            del log.escapes[count:]
        self._idle_calls = self._idle_calls + 1 if is_idle else 0
        # Outside a for statement, nothing may ever say that the loop has ended.
        is_looked_at = (
            kind is CallKind.PYTHON or func is Tensor.__repr__
        ) and not issued.was_evaluated
        may_be_over = (kind is CallKind.BACKWARD or is_looked_at) and not self.is_in_for
        if may_be_over or self._idle_calls > _MOST_IDLE_CALLS:
            issued.tape.has_unseen_calls |= kind is not CallKind.BACKWARD
            self.settle(stays_on=False)
        return result

    def on_freed(self, _: object) -> None:
        """Nothing is left to follow once a batch's last tensor is gone."""
        live = (True for issued in self.queue.open for _ in issued.tape.live_tensors())
        if self.is_taping and not (self.is_in_for or any(live)):
            self.switch_off()

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in SIZE_READS and func not in _QUESTIONS:
            kwargs = self.copies.keywords(func, args, kwargs, self._sees_every_write)
        if func in own_counts.SIGNATURES:
            return own_counts.by_own_counts(self, func, args, kwargs)
        return super().run_function(func, args, kwargs)

    def _sees_every_write(self) -> bool:
        """It does not outside a for statement, or once NumPy has been given a batch's memory."""
        calls = (call for issued in self.queue.open for call in issued.tape.calls)
        is_shared = any(call.kind is CallKind.PYTHON for call in calls)
        return self.is_in_for and bool(self.queue.open) and not is_shared

    def _run_between_steps(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with internals.no_function_modes():
            is_marked = any(self.entry(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if not is_marked:
            return func(*args, **kwargs)
        with self.following(Batch(0), PassLog()):
            result = func(*args, **kwargs)
            self.note_reads(self.log.escapes)
        return result

    def note_reads(self, escapes: Iterable[Escape]) -> None:
        self.reads.update(escape.place.line for escape in escapes)

    def _park(self) -> None:
        for issued in self.queue.open:
            for tensor in issued.tape.live_tensors():
                kind = type(tensor)
                if not (isinstance(tensor, nn.Parameter) or kind in self._parked.values()):
                    if kind not in self._parked:
                        members = {"__torch_function__": classmethod(self._wake), "unparked": kind}
                        self._parked[kind] = type(kind.__name__, (kind,), members)
                    tensor.__class__ = self._parked[kind]

    def wake(self, issued: IssuedBatch) -> None:
        """Follow a loop that has left its iterator, as ``next(iter(loader))`` does."""
        if not self.modes.are_on:
            unpark(issued.tape.live_tensors())
            self.settle(stays_on=True)

    def _wake(self, kind: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = leaves((args, kwargs))
        if not self.modes.are_on and (func in _QUESTIONS or func in SIZE_READS):
            with internals.no_function_modes():  # A look at a batch's shape starts nothing.
                result = func(*args, **(kwargs or {}))
                if self.is_taping and (issued := self.issued_batch_of(values)) is not None:
                    issued.tape.record(func, args, kwargs or {}, [], result, [], user_line)
            return result
        unpark(values)
        if self.is_taping and (issued := self.issued_batch_of(values)) is not None:
            self.wake(issued)
        return func(*args, **(kwargs or {}))


@contextmanager
def unwatched() -> Iterator[None]:
    """For eachgrad's own work between the loop's calls, which touches no record."""
    with internals.no_function_modes(), internals.no_dispatch_modes():
        yield


def unpark(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) and "unparked" in vars(type(value)):
            value.__class__ = type(value).unparked  # type: ignore[attr-defined]

"""The passes whose calls may be put off: those that were recorded, and the batch sizes between."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eachgrad.privacy.tracing.calls import END, OperatorCall, RecordedCall, SameArgument, Slot
from eachgrad.privacy.tracing.programs import CompiledProgram

_MOST_LINES = 200_000
_MOST_SPANS = 256


@dataclass
class KnownCall:
    """A line of the known passes, and each line that has followed it."""

    line: RecordedCall | None = None
    after: dict[OperatorCall, "KnownCall"] = field(default_factory=dict)
    program: CompiledProgram | None = None  # Where a stretch ends.


class KnownPass(NamedTuple):
    lines: tuple[RecordedCall, ...]  # Of the forward pass.
    programs: tuple[CompiledProgram, ...]  # One for each stretch.


@dataclass
class _Span:
    """Recorded passes that differ only in integers that are multiples of their records.

    A slice or a chunk may begin to cut at some size, so it tells nothing beyond its ends.
    """

    least: int
    most: int
    pattern: KnownPass


class KnownPasses:
    def __init__(self) -> None:
        self._first = KnownCall()
        self._line_count = 0
        self._spans: list[_Span] = []

    def start(self) -> KnownCall:
        """Where every pass begins. Lines that are forgotten here come back from the spans."""
        if self._line_count > _MOST_LINES:
            self._first, self._line_count = KnownCall(), 0
        return self._first

    def learn(self, recorded: KnownPass, records: int) -> None:
        self._add(recorded)
        if records < 2:  # A size of 1 has strides, and code, of its own.
            return
        for span in self._spans:
            try:
                span.pattern = _merged(span.pattern, span, recorded, records)
            except _Differ:
                continue
            span.least, span.most = min(span.least, records), max(span.most, records)
            return
        self._spans = [*self._spans[1 - _MOST_SPANS :], _Span(records, records, recorded)]

    def foresee(self, lines: Sequence[RecordedCall], call: OperatorCall, records: int) -> None:
        """Add a pass that begins with these lines and this call, if one lies within a span."""
        begun = [*(line.call for line in lines), call]
        for span in self._spans:
            own, programs = span.pattern
            if not span.least <= records <= span.most or len(own) < len(begun):
                continue
            places = reversed(range(len(begun)))  # The last is the likeliest to differ.
            is_same = all(_at(own[n].call, records) == begun[n] for n in places)
            if is_same and all(program.variant.is_proven for program in programs):
                self._add(_at(span.pattern, records))
                return

    def _add(self, added: KnownPass) -> None:
        known, ends = self._first, iter(added.programs)
        for line in added.lines:
            if line.call not in known.after:
                known.after[line.call] = KnownCall(line)
                self._line_count += 1
            known = known.after[line.call]
            known.program = next(ends) if line.call.func == END else None


@dataclass(frozen=True)
class _TimesRecords:
    count: int


class _Differ(Exception):
    """Two passes differ by more than their records."""


def _merged(pattern: Any, span: _Span, recorded: Any, records: int) -> Any:
    """The pattern that gives both. Only a span of one size can learn what is per record."""
    if isinstance(pattern, _TimesRecords):
        if type(recorded) is int and recorded == pattern.count * records:
            return pattern
    elif type(pattern) is not type(recorded):
        raise _Differ
    elif pattern == recorded:
        return pattern
    elif type(pattern) is int:
        count, rest = divmod(pattern, span.least)
        if span.least == span.most and not rest and recorded == count * records:
            return _TimesRecords(count)
    elif _holds_sizes(pattern) and len(pattern) == len(recorded):
        pairs = zip(pattern, recorded, strict=True)
        return _like(pattern, [_merged(ours, span, theirs, records) for ours, theirs in pairs])
    raise _Differ


def _at(pattern: Any, records: int) -> Any:
    if isinstance(pattern, _TimesRecords):
        return pattern.count * records
    return _like(pattern, [_at(x, records) for x in pattern]) if _holds_sizes(pattern) else pattern


def _holds_sizes(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, Slot | SameArgument)


def _like(old: Any, items: list[Any]) -> Any:
    return tuple(items) if type(old) is tuple else type(old)(*items)

"""Telling the numbers that Python computed from a batch's sizes from constants that equal them."""

import math
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from eachgrad.privacy.loop import source
from eachgrad.privacy.loop.tape import CallKind, Tape, TapedCall, numbers_in

_ARITHMETIC = re.compile(r"_*[ir]?(true_?|floor_?)?(div|mul|add|sub|pow)")
_SHAPING = re.compile(
    r"view|reshape|expand|repeat|tile|broadcast|zeros|ones|full|empty|rand|arange|linspace|eye|"
    r"narrow|split|unflatten|item__|interpolate|pad|slice"
)
_MOST_FACTORS = 5
_MOST_INTERPRETATIONS = 32
_MOST_REMEMBERED = 4096

NumberPlace = tuple[TapedCall, int]  # A call, and a number's place among its numbers.


def is_arithmetic(call: TapedCall) -> bool:
    return bool(_ARITHMETIC.match(call.name))


def may_hold_sizes(call: TapedCall) -> bool:
    return is_arithmetic(call) or bool(_SHAPING.search(call.name)) or call.kind is CallKind.MODEL


class Constants:
    """A number that a line gave at two sizes of batch is a constant."""

    def __init__(self) -> None:
        self._records: dict[object, int | None] = {}  # The one size that it was seen at, or None.

    def note(self, tape: Tape) -> None:
        if len(self._records) > _MOST_REMEMBERED:
            self._records = {key: None for key, size in self._records.items() if size is None}
        for call in filter(may_hold_sizes, tape.calls):
            for place, number in enumerate(numbers_in(call.arguments)):
                key = call.line, call.name, place, number
                if self._records.setdefault(key, tape.records) != tape.records:
                    self._records[key] = None

    def has(self, call: TapedCall, place: int, number: Any) -> bool:
        is_known = self._records.get((call.line, call.name, place, number), 0) is None
        return is_known or number in source.literals(call.line)


class Interpretation(NamedTuple):
    """By default, a number that equals a size is that size, unless it is known to be a constant."""

    flipped: frozenset[NumberPlace] = frozenset()
    multiples: bool = False  # So is any multiple of the number of records, or its inverse.
    unread: bool = False  # So is the number of records, though the loop never asked for it.


def interpretations(doubtful: list[NumberPlace], has_noise: bool) -> Iterator[Interpretation]:
    """The likeliest first. ``doubtful`` grows as replays meet numbers that could be either."""

    def candidates() -> Iterator[Interpretation]:
        yield Interpretation()
        yield Interpretation(multiples=True)
        if not has_noise:  # Nothing is promised, so a constant may stand for the batch's size.
            yield Interpretation(frozenset(doubtful), unread=True)
            yield Interpretation(unread=True)
        later = [(call, n) for call, n in doubtful if any((call, m) in doubtful for m in range(n))]
        yield from (Interpretation(frozenset(slots)) for slots in (later, doubtful))
        for count in (1, 2, 3):
            yield from (Interpretation(frozenset(slots)) for slots in combinations(doubtful, count))

    tried: set[Interpretation] = set()
    while len(tried) < _MOST_INTERPRETATIONS:
        interpretation = next(
            (interpretation for interpretation in candidates() if interpretation not in tried), None
        )
        if interpretation is None:
            return
        tried.add(interpretation)
        yield interpretation


class SizeMap:
    """What each size that the loop has read becomes in another batch."""

    def __init__(self, before: int, now: int, multiples: bool) -> None:
        self._before, self._now, self._multiples = before, now, multiples
        self._read: dict[tuple[int, int], None] = {}
        self._new: dict[float, list[float]] = {}
        self.shapes: dict[tuple[int, ...], tuple[int, ...]] = {}

    def note_shape(self, old: list[int], new: list[int]) -> None:
        """Python may go on to multiply sizes, or to drop a sequence's last position."""
        if self.shapes.get(tuple(old)) == tuple(new):
            return
        self.shapes[tuple(old)] = tuple(new)
        pairs = list(zip(old, new, strict=False))
        lengths = [(a, b) for a, b in pairs if b != a > 2 and (a, b) != (self._before, self._now)]
        self._read.update(dict.fromkeys([*pairs, *((a - 1, b - 1) for a, b in lengths)]))
        factors = [*combinations(self._read, 1), *combinations(self._read, 2)]
        for count in range(2, min(len(old), _MOST_FACTORS) + 1):
            factors += combinations(pairs, count)
        for some in factors:
            self.note(*map(math.prod, zip(*some, strict=True)))

    def note(self, old: float, new: float) -> None:
        if old != new and new not in self._new.setdefault(old, []):
            self._new[old].append(new)

    def resized(self, number: Any, earlier: int = 0) -> Any:
        """Two sizes may have been equal. A call that has both has them in the order of reading."""
        if number in self._new:
            return type(number)(self._new[number][: earlier + 1][-1])
        if self._multiples and number and self._before in self._new:
            if number % self._before == 0:
                return number // self._before * self._now
            if 1 / number % self._before == 0:
                return number * self._before / self._now
        inverses = (
            1 / new[0] for old, new in self._new.items() if old * new[0] and number == 1 / old
        )
        return next(inverses, number)

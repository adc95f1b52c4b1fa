"""Keeping eachgrad's own repetitions out of a pass's sequence of operations.

The checks compare records for each new sequence. A loop over the records would give a new one for
each size of batch. Only that list is shortened: every operation is still followed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from eachgrad import internals
from eachgrad.privacy.flow.trail import Trail

Result = TypeVar("Result")


def _lists() -> list[list[Any]]:
    for mode in internals.function_modes():
        trail = getattr(getattr(mode, "handler", None), "__self__", None)
        if isinstance(trail, Trail) and mode.is_on:
            return [trail.log.operations, trail.log.numbers]
    return []


@contextmanager
def off_the_path() -> Iterator[list[list[Any]]]:
    """Yield a list that gets the block's operations and its numbers, in place of the log."""
    starts = [(entries, len(entries)) for entries in _lists()]
    taken: list[list[Any]] = []
    try:
        yield taken
    finally:
        for entries, start in starts:
            taken.append(entries[start:])
            del entries[start:]


def for_each_record(function: Callable[[int], Result], records: int) -> list[Result]:
    """The log gets each different run once, in an order that does not follow the records'."""
    results, lists = [], _lists()
    runs: list[set[tuple[Any, ...]]] = [set() for _ in lists]
    for record in range(records):
        with off_the_path() as taken:
            results.append(function(record))
        for different, run in zip(runs, taken, strict=True):
            different.add(tuple(run))
    for entries, different in zip(lists, runs, strict=True):
        entries += [entry for run in sorted(different, key=hash) for entry in run]
    return results

"""From the marks of an operator's inputs to those of its outputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from eachgrad.privacy.flow import arithmetic, movement  # noqa: F401 (they register the rules)
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch
from eachgrad.privacy.flow.marks import Marks
from eachgrad.privacy.flow.measuring import BeforeRead, Measurements
from eachgrad.privacy.flow.operation import COARSE, RULES, MarkRule, Operation, Operator
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.shadows import StorageEntry, TensorMarks

INDEX_NAMES = ("index", "indices")


class Propagated(NamedTuple):
    marks: list[Marks]  # For each output.
    entry: StorageEntry
    meeting: Place | None  # This operator's place, if records meet in it.


@cache
def rule_for(operator: Operator) -> MarkRule | None:
    return RULES.get(operator.name, arithmetic.pointwise if operator.is_pointwise else None)


class Propagation:
    def __init__(self, here: Callable[[str], Place], before_read: BeforeRead) -> None:
        self._here = here
        self._measurements = Measurements(before_read)

    def through(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        readings: list[TensorMarks],
        outputs: list[Tensor],
    ) -> Propagated:
        def marks_from(sources: Sequence[TensorMarks]) -> list[Marks]:
            marked = {id(reading.tensor): reading.marks for reading in sources}
            return self._marks(Operation(operator, args, kwargs, marked, outputs))

        batch = readings[0].entry.batch
        if any(reading.entry.batch is not batch for reading in readings):
            batch, readings = self._in_one_batch(operator.name, readings)
        known = [reading for reading in readings if not reading.entry.is_guess]
        suspicion = next(filter(None, [reading.entry.suspicion for reading in readings]), None)
        found, origin, meeting = marks_from(readings), None, None
        is_mixed = any(map(mk.any_mixed, found))
        if is_mixed and len(known) < len(readings):
            found = marks_from(known) if known else [mk.public(0)] * len(found)
            is_mixed = any(map(mk.any_mixed, found))
            # A guess takes row n for record n, which says nothing once the rows have moved.
            has_moved = batch.is_reordered or any(name in operator.defaults for name in INDEX_NAMES)
            if not (is_mixed or (known and has_moved)):
                meeting = self._here(operator.name)
                suspicion = suspicion or meeting
        if is_mixed:
            origin = next((r.entry.origin for r in known if mk.any_mixed(r.marks)), None)
            if origin is None:
                origin = meeting = self._here(operator.name)
        return Propagated(found, StorageEntry(batch, None, not known, origin, suspicion), meeting)

    def _in_one_batch(
        self, name: str, readings: list[TensorMarks]
    ) -> tuple[Batch, list[TensorMarks]]:
        """To the present batch, every record of another is a stranger."""
        known = [reading.entry.batch for reading in readings if not reading.entry.is_guess]
        batches = known or [reading.entry.batch for reading in readings]
        batch = next((batch for batch in batches if not batch.is_finished), batches[0])
        kept = []
        for tensor, marks, entry in readings:
            if entry.batch is batch:
                kept.append(TensorMarks(tensor, marks, entry))
            elif not entry.is_guess:
                origin = self._here(f"{name} with a value kept from another batch")
                kept.append(TensorMarks(tensor, mk.as_mixed(marks), entry._replace(origin=origin)))
        return batch, kept

    def _marks(self, op: Operation) -> list[Marks]:
        """By the rule; or by measuring; or else every output depends on every input."""
        rule = rule_for(op.operator)
        given = None if rule is None else rule(op)
        found = given if given is None or isinstance(given, list) else [given] * len(op.outputs)
        if found is not None and not (op.operator.name in COARSE and any(map(mk.any_mixed, found))):
            return [mk.compacted(np.asarray(marks)) for marks in found]
        everything = arithmetic.pooling_everything(op)
        has_overwritten = rule is not None and bool(op.operator.writes)
        if mk.any_mixed(everything) and not has_overwritten:
            found = self._measurements.marks(op) or found
        return found or [everything] * len(op.outputs)

"""What marks cannot show: whether a record's gradient changes with the rest of its batch.

The batch's size, its order and its padding are not values, and Python's values carry no marks. So
the same records run together and apart, and other records are taken to extremes. This is a sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice, product

import numpy as np

from eachgrad.errors import SamplesInteract
from eachgrad.privacy import refusals
from eachgrad.privacy.checks.trials import GROUP, Outcome, Trials
from eachgrad.privacy.data.collation import Record, size_of
from eachgrad.privacy.data.extremes import Extreme, high, invalid, low, taken_to
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.trail import Forcing

_UNUSUAL_SIZES = (5, 7, 11)
_JITTERS = 3
_MOST_FORCED = 64

SubBatches = Sequence[Sequence[Record]]


class BatchComparison:
    """One run of the comparisons, on a batch's records. Each method raises if it finds a fault."""

    def __init__(self, trials: Trials, records: Sequence[Record], most: int, code: str) -> None:
        self._trials, self._most, self._code = trials, most, code
        # The shortest record has the most padding in a batch, and the longest brings it.
        ordered = sorted(records, key=size_of)
        picked = sorted({0, len(ordered) // 2, len(ordered) - 1})
        self._group = [ordered[place] for place in picked]
        self._rest = [record for place, record in enumerate(ordered) if place not in picked]
        self._singles: dict[bool, list[Outcome]] = {}
        self.is_partial = False  # Whether Python's random branches kept some sizes from comparing.

    def confirm_suspicion(self) -> None:
        """Rows that were guessed to be records may have had the batch's length by chance."""
        real = self._trials.real
        sizes = [size for size in _UNUSUAL_SIZES if size != real.batch.records][:2]
        batches = (list(islice(cycle(self._group), size)) for size in sizes)
        if all(self._trials.run(chosen, gradients=False).suspicion for chosen in batches):
            raise refusals.mixing(self._trials.model, real.suspicion)

    def may_agree(self) -> bool:
        """A quick look, with forward passes alone."""
        apart = Outcome.of_parts(self._alone(False)[: self._most])
        together = self._run(self._group[: self._most], False)
        return not apart.misfits(together) or apart.draws != together.draws

    def split_the_group(self, gradients: bool) -> None:
        singles = [[record] for record in self._group]
        alone = self._alone(gradients)
        if self._most > 1:
            self._compare(singles[: self._most], alone[: self._most], gradients, details=gradients)
        elif self._may_keep_records() and self._run(singles[0], False).misfits(alone[0]):
            raise refusals.not_repeatable()

    def split_the_batch(self, gradients: bool) -> None:
        halves = [half for half in (self._rest[::2], self._rest[1::2]) if half]
        if halves:
            outcomes = self._alone(gradients) + [self._run(half, gradients) for half in halves]
            self._compare([*([record] for record in self._group), *halves], outcomes, gradients)
        elif not gradients:
            self.split_the_group(gradients)

    def _run(self, chosen: Sequence[Record], gradients: bool) -> Outcome:
        return self._trials.run(chosen, gradients=gradients)

    def _alone(self, gradients: bool) -> list[Outcome]:
        if gradients not in self._singles:
            self._singles[gradients] = [self._run([record], gradients) for record in self._group]
        return self._singles[gradients]

    def _compare(
        self, parts: SubBatches, apart: list[Outcome], gradients: bool, details: bool = False
    ) -> None:
        whole = [record for part in parts for record in part]
        together = self._trials.run(whole, gradients=gradients, details=details)
        misfits, trials = Outcome.of_parts(apart).misfits(together), self._trials
        if not misfits:
            return
        repeats = not self._run(whole, False).misfits(together)
        if not repeats and self._may_keep_records():
            raise refusals.not_repeatable()
        # Python's draws follow a record's place in the batch, so they are steadied too; but not
        # if the records' own values may come back from Python.
        is_random = not repeats or len(Outcome.of_parts([*apart, together]).draws) > 1
        if is_random and not self._may_keep_records():
            trials = replace(trials, pinned={}, pins_numbers=repeats)
            together = trials.run(whole, gradients=gradients)
            apart = [trials.run(part, gradients=gradients) for part in parts]
            misfits = Outcome.of_parts(apart).misfits(together)
        if misfits and is_random and self._draws_matter(trials, whole, together):
            if not repeats:
                raise refusals.not_repeatable()
            self._compare_the_first(trials, whole, apart[0], together)
        elif misfits and misfits > self._unsteady(trials, [whole, *parts], [together, *apart]):
            raise self._diagnosis(trials)

    def _may_keep_records(self) -> bool:
        real = self._trials.real
        return bool(real.log.escapes) or real.batch.has_python_values

    @staticmethod
    def _draws_matter(trials: Trials, whole: list[Record], together: Outcome) -> bool:
        others = (trials.run(whole, gradients=False, seed=seed) for seed in range(1, 9))
        return any(other.misfits(together) for other in others)

    def _compare_the_first(
        self, trials: Trials, whole: list[Record], alone: Outcome, together: Outcome
    ) -> None:
        """Only the first record gets the same draws as it does alone, or among its own copies."""
        copies = [whole[0]] * len(whole)

        def at_an_end(outcome: Outcome, other: Outcome) -> bool:  # The shortest sorts to an end.
            return not all(
                outcome.row(a).misfits(other.row(b)) for a, b in product((0, -1), repeat=2)
            )

        for seed in (None, 1, 2):  # One draw may hide the fault, as by dropping every word.
            run = partial(trials.run, gradients=False, seed=seed)
            single, chosen = (alone, together) if seed is None else (run(whole[:1]), run(whole))
            if not at_an_end(single, chosen):
                among_copies = run(copies)
                if among_copies.draws != chosen.draws or not at_an_end(among_copies, chosen):
                    raise self._blame_the_batch(refusals.UNSTEADY_DRAWS)
        alike = trials.run(copies, gradients=False, alike=True)
        if Outcome.of_parts([alone] * len(copies)).misfits(alike):
            others = (trials.run(copies, gradients=False, alike=True, seed=n) for n in range(1, 9))
            is_steady = all(other.log.operations == alike.log.operations for other in others)
            if is_steady and not self._may_keep_records():
                raise self._diagnosis(trials)
            self.is_partial = True

    @staticmethod
    def _unsteady(trials: Trials, batches: SubBatches, outcomes: list[Outcome]) -> int:
        """How many records a few roundings move too, as at a tie or a huge value in a softmax."""
        pairs = list(zip(batches, outcomes, strict=True))

        def moved(jitter: int, chosen: Sequence[Record], outcome: Outcome) -> int:
            gradients = outcome.norms is not None
            return trials.run(chosen, gradients=gradients, jitter=jitter).misfits(outcome)

        return max(
            max(moved(jitter, *pairs[0]), sum(moved(jitter, *pair) for pair in pairs[1:]))
            for jitter in range(_JITTERS)
        )

    def _diagnosis(self, trials: Trials) -> SamplesInteract:
        self.force_escapes()  # It can name the operation.
        first, real = self._group[0], trials.real
        alone = trials.run([first], details=True)
        for count in (min(GROUP, self._most), real.batch.records):
            copies = trials.run([first] * max(count, 2), details=True, alike=True)
            if (
                Outcome.of_parts([alone] * len(copies.losses)).misfits(copies)
                and not real.log.gaps
                and not real.log.moves
            ):
                return refusals.dependence_on_size(
                    trials.model, _first_change(alone, copies), self._code
                )
        return self._blame_the_batch()

    def _blame_the_batch(self, aside: str = "") -> SamplesInteract:
        real, collate_fn = self._trials.real, self._trials.records.collate_fn
        places = [
            *real.log.gaps,
            *(escape.place for escape in real.log.escapes if not escape.is_branch),
            *real.log.moves,
        ]
        if (
            collate_fn is not None
            and size_of(self._group[0]) != size_of(self._group[-1])
            and not real.log.gaps
        ):
            return refusals.dependence_on_padding(collate_fn, aside)
        code = self._code
        if collate_fn is not None:
            code += f", and in collate_fn ({refusals.definition(collate_fn)})"
        return refusals.dependence_on_batch(
            self._trials.model, next(iter(places), None), code, aside
        )

    def force_escapes(self) -> None:
        """Wherever values leave the tensors, take all records' but the first to extremes."""
        real, group = self._trials.real, self._group[: self._most]
        leaves_tensors = real.log.escapes or real.batch.has_python_values
        if len(group) < 2 or self._trials.processes.shares_batches or not leaves_tensors:
            return
        usual = cache(partial(self._trials.run, group))
        sources = {escape.source: escape for escape in usual(gradients=False).log.escapes}
        for source, escape in islice(sources.items(), _MOST_FORCED):
            if self._moves_the_first(usual, partial(self._forced_at, source)):
                raise refusals.mixing_in_python(self._trials.model, source, escape.place)
        if real.batch.has_python_values and self._moves_the_first(usual, self._among_extremes):
            raise self._blame_the_batch()
        if self._run(group, False).misfits(usual(gradients=False)):  # An extreme value has stuck.
            raise refusals.not_repeatable()

    def _forced_at(self, source: Place, extreme: Extreme, gradients: bool) -> Outcome:
        group = self._group[: self._most]
        return self._trials.run(group, gradients=gradients, forcing=Forcing(source, extreme))

    def _among_extremes(self, extreme: Extreme, gradients: bool) -> Outcome:
        first, *others = self._group[: self._most]
        options = {"integers": False, "tensors": False}
        changed = [[taken_to(extreme, view, **options) for view in views] for views in others]
        return self._trials.run([first, *changed], gradients=gradients)

    def _moves_the_first(
        self, usual: Callable[..., Outcome], run: Callable[[Extreme, bool], Outcome]
    ) -> bool:
        has_come_back = False
        for extreme in (high, low, invalid):
            if extreme is invalid and not has_come_back:
                break  # It is only logged, and a NaN would spoil the log.
            before = usual(gradients=False)
            try:
                with np.errstate(all="ignore"):
                    outcome = run(extreme, False)
                    has_come_back |= _path(outcome) != _path(before) or bool(outcome.log.gaps)
                    # Equal losses have equal gradients, unless they were computed another way.
                    if _shares_a_record(before, outcome) and _path(outcome) != _path(before):
                        before, outcome = usual(gradients=True), run(extreme, True)
            except Exception as error:
                if refusals.is_verdict(error):
                    raise
                continue  # An assertion only raises, and code may reject what it could never meet.
            if outcome.draws == before.draws and not _shares_a_record(before, outcome):
                return True
        return False


def _path(outcome: Outcome) -> object:
    return outcome.log.operations, repr(outcome.log.numbers)


def _shares_a_record(usual: Outcome, outcome: Outcome) -> bool:
    """The first record may have been sorted into any row."""
    return not all(usual.row(place).misfits(outcome) for place in range(len(usual.losses)))


def _first_change(first: Outcome, second: Outcome) -> Place | None:
    assert first.log.details is not None
    assert second.log.details is not None
    pairs = zip(first.log.details.numbers, second.log.details.numbers, strict=False)
    return next((theirs[0] for ours, theirs in pairs if ours != theirs), None)

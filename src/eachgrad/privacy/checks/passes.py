"""One followed pass through the user's code, and what its marks establish."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import SamplesInteract
from eachgrad.internals import local_part
from eachgrad.precision import widened
from eachgrad.privacy import refusals
from eachgrad.privacy.checks.state import NO_WRITES, Snapshot, Writes
from eachgrad.privacy.data.collation import Collated
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import PassLog
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.runner import AT_ONCE, Runner
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.randomness import PythonState


class LossProgram(Protocol):
    """The user's code from a collated batch to one loss for each row, to run again."""

    @property
    def most_records(self) -> int:
        """The largest batch that it may be given."""

    @property
    def description(self) -> str:
        """Where its code is, for an error message."""

    def variants(self) -> Iterator[Callable[[Any, int], Tensor]]:
        """Functions of a batch and its number of rows. One of them is the user's code."""


def stored_records(trail: Trail, model: nn.Module, snapshot: Snapshot) -> SamplesInteract | None:
    for name, tensor in snapshot.saved_values():
        reading = trail.read(local_part(tensor))
        if reading is not None and not reading.entry.is_guess and reading.marks.any():
            trail.forget(local_part(tensor))  # Once the user has cleared it, the run may go on.
            return refusals.state_leak(model, name, reading.entry.origin)
    return None


class FollowedPass:
    """It begins with a batch. Run the user's code under ``following``, then call ``close``."""

    def __init__(self, trail: Trail, model: nn.Module, collated: Collated, log: PassLog) -> None:
        self.trail, self.notes, self.log = trail, collated.notes, log
        self.batch = collated.notes.batch
        self.python_state = PythonState.now()
        self.suspicion: Place | None = None
        self._model = model
        self._snapshot: Snapshot | None = None
        self._row_losses: Tensor | None = None  # If people have several each.
        self._shares = None if self.notes.shares is None else torch.from_numpy(self.notes.shares)
        log.moves += self.notes.moves
        collated.mark(trail)
        if self.batch.has_sparse_tensors:
            log.gaps.append(trail.here("a sparse tensor of the batch"))

    def watch_model(self) -> None:
        """From now on, keep what is needed to undo writes to the model."""
        self._snapshot = self._snapshot or Snapshot(self._model)
        self.trail.before_write = self._snapshot.before_write

    @contextmanager
    def following(self, runner: Runner = AT_ONCE) -> Iterator[None]:
        self.watch_model()
        with self.trail.following(self.batch, self.log, runner):
            yield
            if runner is not AT_ONCE and self._snapshot is not None:
                with internals.no_function_modes():
                    runner.before_read("a buffer", self._snapshot.replacements())

    def record_losses(self, losses_of: Callable[[Any, int], Tensor], batch: Any) -> Tensor:
        """One loss for each record, from those of its rows. Call it under ``following``."""
        losses, views = losses_of(batch, self.batch.rows), self.batch.views
        if isinstance(views, int):
            return losses if views == 1 else losses.view(self.batch.records, views).mean(1)
        assert self._shares is not None
        self._row_losses = losses if self.batch.rows > self.batch.records else None
        users_own = len(self.log.operations)
        losses = _weighted_sums(widened(losses), self._shares, views)
        del self.log.operations[users_own:]  # Other sizes of people are no new path.
        return losses

    def refusal(self, losses: Tensor | None) -> Exception | None:
        """Why this pass must not be released, as far as its marks tell."""
        found = self.notes.refusal
        if found is None and self._snapshot is not None:
            found = stored_records(self.trail, self._model, self._snapshot)
        return found or (None if losses is None else self._disorder() or self._mixing(losses))

    def _disorder(self) -> SamplesInteract | None:
        """Even whole people may not swap places, as each would get the other's shares."""
        row_losses, self._row_losses = self._row_losses, None
        reading = None if row_losses is None else self.trail.read(row_losses)
        if reading is None or reading.entry.is_guess or mk.any_mixed(reading.marks):
            return None
        expected = mk.of_rows(self.batch.records, self.batch.views, 0, 1)
        is_moved = reading.entry.batch is self.batch and mk.any_mixed(reading.marks | expected)
        return refusals.rows_out_of_order(self.log.moves) if is_moved else None

    def _mixing(self, losses: Tensor) -> SamplesInteract | None:
        self.log.gaps += [escape.place for escape in self.log.escapes if escape.was_written()]
        reading = self.trail.read(losses)
        if reading is None or (reading.entry.is_guess and reading.entry.shadow is None):
            if self.batch.records > 1:
                self.log.gaps.append(self.trail.here("losses that no record was followed to"))
            return None
        marks, entry = reading.marks, reading.entry
        self.suspicion = entry.suspicion
        if entry.is_guess:
            return None
        if mk.any_mixed(marks):
            return refusals.mixing(self._model, entry.origin, self.log.moves)
        owners = list(filter(None, marks.tolist())) * (len(losses) // len(marks))
        if entry.batch is not self.batch or len(set(owners)) < len(owners):
            return refusals.mixing(self._model, None)
        return None

    def close(self) -> Writes:
        """Undo the pass's writes to the model, and return them."""
        self.batch.is_finished, self._row_losses = True, None
        snapshot, self._snapshot = self._snapshot, None
        writes = NO_WRITES if snapshot is None else snapshot.writes()
        self.trail.before_write = lambda tensor: None
        for slot in (*writes.before.slots.values(), *writes.after.slots.values()):
            if slot.tensor is not None:
                self.trail.forget(local_part(slot.tensor))
        writes.before.apply()
        return writes


def _weighted_sums(losses: Tensor, shares: Tensor, counts: tuple[int, ...]) -> Tensor:
    """Over each person's rows. It uses no index, whose values would have to come off the device."""
    terms = losses * shares.to(losses.dtype).to(losses.device, non_blocking=True)
    runs = [(len(list(people)), count) for count, people in groupby(counts)]
    if len(runs) == 1:
        return terms.view(runs[0]).sum(1)
    parts = terms.split_with_sizes([people * count for people, count in runs])
    return torch.cat([part.view(run).sum(1) for part, run in zip(parts, runs, strict=True)])

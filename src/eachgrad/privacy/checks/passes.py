"""One followed pass through the user's code, and what its marks establish."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn

from eachgrad.errors import SamplesInteract
from eachgrad.privacy.checks import refusals
from eachgrad.privacy.checks.collation import Collated
from eachgrad.privacy.checks.state import NO_WRITES, Snapshot, Writes, local_part
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Log
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.randomness import PythonState


class Program(Protocol):
    """The user's code from a collated batch to one loss for each record, to run again."""

    @property
    def most_records(self) -> int:
        """The largest batch that it may be given."""

    @property
    def description(self) -> str:
        """Where its code is, for an error message."""

    def variants(self) -> Iterator[Callable[[Any, int], Tensor]]:
        """Functions of a batch and its number of records. One of them is the user's code."""


def stored_records(trail: Trail, model: nn.Module, snapshot: Snapshot) -> SamplesInteract | None:
    for name, tensor in snapshot.saved_values():
        reading = trail.read(local_part(tensor))
        if reading is not None and not reading.entry.is_guess and reading.marks.any():
            trail.forget(local_part(tensor))  # Once the user has cleared it, the run may go on.
            return refusals.state_leak(model, name, reading.entry.origin)
    return None


class FollowedPass:
    """It begins with a batch. Run the user's code under ``following``, then call ``close``."""

    def __init__(self, trail: Trail, model: nn.Module, collated: Collated, log: Log) -> None:
        self.trail, self.notes, self.log = trail, collated.notes, log
        self.batch = collated.notes.batch
        self.python_state = PythonState.now()
        self.suspicion: Place | None = None
        self._model = model
        self._snapshot: Snapshot | None = None
        log.moves += self.notes.moves
        collated.mark(trail)
        if self.batch.has_sparse_tensors:
            log.gaps.append(trail.here("a sparse tensor of the batch"))

    def watch_model(self) -> None:
        """From now on, keep what is needed to undo writes to the model."""
        self._snapshot = self._snapshot or Snapshot(self._model)
        self.trail.before_write = self._snapshot.before_write

    @contextmanager
    def following(self) -> Iterator[None]:
        self.watch_model()
        with self.trail.following(self.batch, self.log):
            yield

    def refusal(self, losses: Tensor | None) -> Exception | None:
        """Why this pass must not be released, as far as its marks tell."""
        found = self.notes.refusal
        if found is None and self._snapshot is not None:
            found = stored_records(self.trail, self._model, self._snapshot)
        return found or (None if losses is None else self._mixing(losses))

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
        self.batch.is_finished = True
        snapshot, self._snapshot = self._snapshot, None
        writes = NO_WRITES if snapshot is None else snapshot.writes()
        self.trail.before_write = lambda tensor: None
        for slot in (*writes.before.slots.values(), *writes.after.slots.values()):
            if slot.tensor is not None:
                self.trail.forget(local_part(slot.tensor))
        writes.before.apply()
        return writes

"""Following the records through ``collate_fn``, so that the batch starts out with true marks.

Tensors are followed. What Python or NumPy does cannot be, so the collation runs again with half of
the records at extremes, and the rows of the others must keep every bit.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from eachgrad.privacy import refusals
from eachgrad.privacy.containers import Opaque, is_plain_list, leaves, tensors_in
from eachgrad.privacy.data import extremes
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch, PassLog
from eachgrad.privacy.flow.marks import Marks
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.shadows import StorageEntry, is_followable
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.randomness import PythonState, seeded

Collate = Callable[[list[Any]], Any]
Record = list[Any]  # An item's views, or a person's rows.
Shares = NDArray[np.float64]


@dataclass(frozen=True)
class Share(Opaque):
    """A row's weight in its person's loss. It is no data, so trials must not change it."""

    weight: float


class Row(NamedTuple):
    value: Any
    share: Share


class PersonInPass(NamedTuple):
    """A person in one pass."""

    person: int
    items: tuple[int, ...]
    total: int  # The items that they give the whole step.
    is_part: bool = False  # If so, they have the pass to themselves, and take others too.
    is_last: bool = True


class TensorLabel(NamedTuple):
    """The marks of one of a batch's tensors. Without any, its rows are guessed."""

    marks: Marks | None
    is_guess: bool = False
    origin: Place | None = None
    suspicion: Place | None = None


@dataclass
class BatchNotes:
    """What collation found. It is plain data, since a worker may have done it."""

    batch: Batch
    labels: list[TensorLabel]
    outline: tuple[object, ...] = ()  # Changes when collation takes another path.
    is_settled: bool = True  # Whether Python's part, if it had one, could be checked.
    refusal: Exception | None = None
    python_state: PythonState | None = None  # Before collation, if it could draw.
    moves: list[Place] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # The batch's, but for the number of records.
    shares: Shares | None = None  # For people, each row's.
    members: tuple[PersonInPass, ...] = ()
    ends_request: bool = True


class Collated(NamedTuple):
    batch: Any
    notes: BatchNotes

    def mark(self, trail: Trail) -> None:
        for tensor, label in zip(tensors_in(self.batch), self.notes.labels, strict=True):
            self.notes.batch.has_sparse_tensors |= not is_followable(tensor)
            entry = StorageEntry(
                self.notes.batch, None, label.is_guess, label.origin, label.suspicion
            )
            trail.mark(tensor, label.marks, entry)


def size_of(record: Any) -> int:
    def size(leaf: Any) -> int:
        if isinstance(leaf, Tensor | np.ndarray):
            return int(np.prod(leaf.shape))
        return len(leaf) if isinstance(leaf, str) or is_plain_list(leaf) else 1

    return sum(map(size, leaves(record)))


def stacked(
    batch: Any, records: int, views: int | tuple[int, ...], shares: Shares | None = None
) -> Collated:
    """A batch that is known to have each record's rows along dimension 0."""
    found, counted = leaves(batch), Batch(records, views)
    labels = [
        TensorLabel(mk.of_rows(records, views, 0, leaf.ndim))
        if leaf.shape[:1] == (counted.rows,)
        else TensorLabel(None, is_guess=True)
        for leaf in found
        if isinstance(leaf, Tensor)
    ]
    counted.has_python_values = len(labels) < len(found)
    return Collated(batch, BatchNotes(counted, labels, shares=shares))


def collated(
    collate_fn: Collate | None, records: Sequence[Record], views: int = 1, thorough: bool = True
) -> Collated:
    """``views`` is for items, and ``thorough`` for a batch that will be trained on."""
    counts: int | tuple[int, ...] = views
    shares = None
    if isinstance(records[0][0], Row):
        counts = tuple(map(len, records))
        shares = np.array([row.share.weight for record in records for row in record])
        records = [[row.value for row in record] for record in records]
    if collate_fn is None or collate_fn is default_collate:
        return stacked(default_collate(_rows(records)), len(records), counts, shares)
    return _Collation(collate_fn, records, counts, shares).run(thorough)


def _rows(records: Sequence[Record]) -> list[Any]:
    return [view for record in records for view in record]


class _Collation:
    def __init__(
        self,
        collate_fn: Collate,
        records: Sequence[Record],
        views: int | tuple[int, ...],
        shares: Shares | None,
    ) -> None:
        self._shares, self._has_moved_rows = shares, False
        self._collate_fn, self._records, self._views = collate_fn, records, views
        self._batch, self._log, self._trail = Batch(len(records), views), PassLog(), Trail()
        self._python, self._torch = PythonState.now(), torch.get_rng_state()
        self._alone: dict[int, list[Tensor]] = {}
        self._dims: dict[int, int] = {}  # For each tensor, the one along which records lie.

    def run(self, thorough: bool) -> Collated:
        copies = [self._copies(record) for record in self._records]
        for number, record in enumerate(copies):
            for tensor in tensors_in(record):
                marks = mk.with_rank(mk.of_records([number]), tensor.ndim)
                self._trail.mark(tensor, marks, StorageEntry(self._batch, is_guess=False))
        with self._trail.following(self._batch, self._log):
            batch = self._collate_fn(_rows(copies))
        self._end = PythonState.now().digest(), torch.get_rng_state()
        self._tensors = tensors_in(batch)
        sizes = list(map(size_of, self._records))
        self._largest = sizes.index(max(sizes))
        labels = [self._label(place) for place in range(len(self._tensors))]
        if self._batch.is_reordered:
            labels = [self._weakened(place, label) for place, label in enumerate(labels)]
        self._batch.has_python_values = len(leaves(batch)) > len(self._tensors)
        path = frozenset(map(str, self._log.operations))
        notes = BatchNotes(self._batch, labels, (path, len(set(sizes)) > 1), moves=self._log.moves)
        notes.python_state, notes.shares = self._python, self._shares
        for place, dim in self._dims.items():
            notes.sizes += [n for d, n in enumerate(self._tensors[place].shape) if d != dim]
        notes.sizes = notes.sizes or [max(sizes)]
        has_numbers = any(map(extremes.holds_python_numbers, leaves(self._records[0])))
        if thorough and len(copies) > 1 and (has_numbers or self._log.escapes):
            self._change_each_half(notes)
        return Collated(batch, notes)

    @staticmethod
    def _copies(record: Record) -> Record:
        return [extremes.copied(view) for view in record]

    def _again(self, records: Sequence[Record]) -> tuple[list[Tensor], bool]:
        """Collate with the same random numbers, and say whether just as many were drawn."""
        with seeded(0, python=self._python):
            torch.set_rng_state(self._torch)
            batch = self._collate_fn(_rows([self._copies(record) for record in records]))
            same = PythonState.now().digest() == self._end[0]
            return tensors_in(batch), same and torch.equal(torch.get_rng_state(), self._end[1])

    def _shape_alone(self, record: int, place: int) -> tuple[int, ...] | None:
        if record not in self._alone:
            self._alone[record] = self._again([self._records[record]])[0]
        alone = self._alone[record]
        fits = len(alone) == len(self._tensors) and alone[place].ndim == self._tensors[place].ndim
        return tuple(alone[place].shape) if fits else None

    def _followed(self, place: int) -> TensorLabel | None:
        reading = self._trail.read(self._tensors[place])
        if reading is None or reading.entry.is_guess or not reading.marks.any():
            return None
        return TensorLabel(reading.marks, False, reading.entry.origin, reading.entry.suspicion)

    def _label(self, place: int) -> TensorLabel:
        tensor, count = self._tensors[place], len(self._records)
        if not is_followable(tensor):
            return TensorLabel(None, is_guess=True)
        followed, entry = self._followed(place), self._trail.entry(tensor)
        suspicion = entry.suspicion if entry else None
        if followed is not None and followed.marks is not None and mk.any_mixed(followed.marks):
            return followed
        if count == 1:
            return followed or TensorLabel(
                mk.with_rank(mk.of_records([0]), tensor.ndim), is_guess=entry is None
            )
        alone = self._shape_alone(self._largest, place) or tensor.shape
        for dim, length in enumerate(tensor.shape):
            if (alone[dim], length) == (len(self._records[self._largest]), self._batch.rows):
                self._dims[place] = dim
                rows = mk.of_rows(count, self._views, dim, tensor.ndim)
                if followed is None or followed.marks is None:
                    return TensorLabel(rows, _is_permutation(tensor), None, suspicion)
                seen = mk.joined_except(followed.marks, dim)
                if not mk.any_mixed(seen):
                    in_order = not mk.any_mixed(seen | rows)
                    self._batch.is_reordered |= not in_order
                    return followed._replace(marks=rows if in_order else seen)
        if followed is not None:
            return followed
        if tuple(alone) == tensor.shape and entry is None:
            return TensorLabel(mk.public(tensor.ndim))
        return TensorLabel(self._end_to_end(place), True, None, suspicion)

    def _end_to_end(self, place: int) -> Marks | None:
        """The marks of a tensor in which each record has a stretch of its own length."""
        tensor = self._tensors[place]
        if self._shape_alone(self._largest, place) in (None, tensor.shape):
            return None
        shapes = [self._shape_alone(record, place) for record in range(len(self._records))]
        for dim, length in enumerate(tensor.shape):
            lengths = [shape[dim] for shape in shapes if shape is not None]
            if len(lengths) == len(shapes) and sum(lengths) == length:
                self._dims[place] = dim
                numbers = np.arange(len(lengths)).repeat(lengths)
                return mk.along(mk.of_records(numbers), dim, tensor.ndim)
        return None

    def _weakened(self, place: int, label: TensorLabel) -> TensorLabel:
        """Once records have moved, only those that were followed are known to be in place."""
        return label if self._followed(place) is not None else label._replace(is_guess=True)

    def _change_each_half(self, notes: BatchNotes) -> None:
        # Integers may be sizes, which rightly move the offsets of records that lie end to end.
        count = len(self._records)
        has_offsets = any(
            place not in self._dims or tensor.shape[self._dims[place]] != self._batch.rows
            for place, tensor in enumerate(self._tensors)
        )
        if not self._keeps_rows(self._again(self._records)[0], notes.labels, ()):
            notes.is_settled = False  # It draws from a generator of its own.
            return
        halves = [range(count // 2), range(count // 2, count)]
        for half, extreme in product(halves, (extremes.high, extremes.invalid)):
            for integers in (False,) if has_offsets else (True, False):
                again = self._with_extremes(half, extreme, integers)
                if again is not None:
                    break
            else:
                notes.is_settled = False
                continue
            if not self._keeps_rows(again, notes.labels, half):
                escape = self._log.escapes[0].place if self._log.escapes else None
                notes.refusal = refusals.mixing_in_collation(self._collate_fn, escape)
                return
            if self._has_moved_rows and self._shares is not None and self._batch.rows > count:
                notes.refusal = refusals.rows_out_of_order(self._log.moves)
                return

    def _with_extremes(
        self, half: range, extreme: extremes.Extreme, integers: bool
    ) -> list[Tensor] | None:
        options = {"integers": integers, "tensors": bool(self._log.escapes)}
        records = [
            [extremes.taken_to(extreme, view, **options) for view in record]
            if n in half
            else record
            for n, record in enumerate(self._records)
        ]
        # The user's code may reject records that it could never meet.
        with suppress(Exception), np.errstate(all="ignore"):
            again, same_draws = self._again(records)
            if same_draws and [t.shape for t in again] == [t.shape for t in self._tensors]:
                return again
        return None

    def _keeps_rows(
        self, again: list[Tensor], labels: list[TensorLabel], changed: Sequence[int]
    ) -> bool:
        """Whether the other records' rows are all still there, in any order."""
        for place, (before, after) in enumerate(zip(self._tensors, again, strict=False)):
            marks = labels[place].marks
            if marks is None or mk.any_mixed(marks) or not before.numel():
                continue
            if before.shape != after.shape:
                return False
            dim = self._dims.get(place, int(np.argmax(marks.shape)) if marks.ndim else 0)
            owners = np.broadcast_to(
                mk.joined_except(marks, dim).reshape(-1), before.shape[dim : dim + 1] or 1
            )
            kept = ~np.isin(owners, mk.of_records(changed)) & ~mk.mixed(owners)
            old, new = _row_bytes(before, dim), _row_bytes(after, dim)
            if not np.array_equal(old[kept], new[kept]):
                self._has_moved_rows = True
                common = Counter(map(bytes, old)) & Counter(map(bytes, new))
                if common.total() < kept.sum():
                    return False
        return True


def _row_bytes(tensor: Tensor, dim: int) -> Any:
    rows = (
        torch.atleast_1d(tensor.detach().as_subclass(Tensor)).movedim(dim, 0).cpu().resolve_conj()
    )
    flat = rows.contiguous().view(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(len(rows), -1).numpy()


def _is_permutation(tensor: Tensor) -> bool:
    """It may undo a sort, and then its rows are in another order than the batch's."""
    is_index = tensor.ndim == 1 and tensor.dtype == torch.int64
    return is_index and sorted(tensor.tolist()) == list(range(len(tensor)))

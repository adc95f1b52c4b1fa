"""Where marks are kept: one entry for each storage, which goes when the storage does."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch
from eachgrad.privacy.flow.marks import Marks, Shadow
from eachgrad.privacy.flow.modes import wraps_others
from eachgrad.privacy.flow.places import Place, SourceLine
from eachgrad.privacy.flow.runner import size_of


class StorageEntry(NamedTuple):
    """What is known of one storage.

    Where values come from outside the tensors, rows are only guessed to be records. Mixing that
    rests on a guess is a suspicion, since any dimension may happen to have the batch's length.
    """

    batch: Batch
    shadow: Shadow | None = None  # None: untraced, so guess from the shape of each view.
    is_guess: bool = True
    origin: Place | None = None  # Where records met, in its mixed elements.
    suspicion: Place | None = None


class TensorMarks(NamedTuple):
    tensor: Tensor
    marks: Marks
    entry: StorageEntry

    @property
    def meeting(self) -> Place | None:
        """Where records met in these values, if they did or may have."""
        origin = self.entry.origin
        return self.entry.suspicion or (origin if origin and mk.any_mixed(self.marks) else None)


def is_followable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or wraps_others(type(tensor)))


def fills_its_storage(tensor: Tensor) -> bool:
    return is_followable(tensor) and tensor.nbytes == size_of(tensor.untyped_storage())


class Shadows:
    def __init__(self) -> None:
        self.recorded_line: SourceLine | None = None  # The user's, while eachgrad repeats its call.
        self._entries: WeakKeyDictionary[Any, StorageEntry] = WeakKeyDictionary()

    def here(self, operation: str) -> Place:
        return Place.here(operation, self.recorded_line)

    def entry(self, tensor: Tensor) -> StorageEntry | None:
        try:
            return self._entries.get(tensor.untyped_storage())
        except RuntimeError:  # It is sparse, or one of torch.func's wrappers.
            return None

    def is_untraced(self, tensor: Tensor) -> bool:
        entry = self.entry(tensor)
        return entry is not None and entry.shadow is None

    def read(self, tensor: Tensor) -> TensorMarks | None:
        """None if the tensor depends on no record."""
        entry = self.entry(tensor)
        if entry is None or (entry.is_guess and entry.batch.is_finished) or not tensor.numel():
            return None
        if entry.shadow is not None:
            return TensorMarks(tensor, entry.shadow.read(tensor), entry)
        records, views = entry.batch.records, entry.batch.views
        if records < 2 or entry.batch.rows not in tensor.shape:
            return None
        dim = tensor.shape.index(entry.batch.rows)
        return TensorMarks(tensor, mk.of_rows(records, views, dim, tensor.ndim), entry)

    def mark(self, tensor: Tensor, marks: Marks | None, entry: StorageEntry) -> None:
        """Give a tensor these marks; with None, have its rows guessed."""
        if not (is_followable(tensor) and tensor.numel()):
            return
        storage = tensor.untyped_storage()
        old, nbytes, shadow = self._entries.get(storage), size_of(storage), None
        if old is not None and old.shadow is not None and tensor.nbytes < nbytes:
            shadow, entry = self._merged(old, old.shadow, entry)
            marks = mk.public(tensor.ndim) if marks is None else marks
        if marks is None:
            self._entries[storage] = entry._replace(shadow=None)
            return
        shadow = mk.written(shadow, tensor, marks, nbytes)
        if entry.suspicion is not None or np.count_nonzero(shadow.cells):
            self._entries[storage] = StorageEntry(entry.batch, shadow, *entry[2:])
        elif old is not None:
            del self._entries[storage]

    def replace(self, tensor: Tensor, entry: StorageEntry) -> None:
        self._entries[tensor.untyped_storage()] = entry

    def forget(self, tensor: Tensor) -> None:
        if self.entry(tensor) is not None:
            del self._entries[tensor.untyped_storage()]

    def _merged(
        self, old: StorageEntry, shadow: Shadow, new: StorageEntry
    ) -> tuple[Shadow | None, StorageEntry]:
        """What stays of a storage's marks, and its new entry, when a part of it is written."""
        origin = old.origin
        if old.is_guess and not (new.is_guess and old.batch is new.batch):
            return None, new
        if old.batch is not new.batch:
            shadow = Shadow.of(shadow.block, mk.as_mixed(shadow.cells))
            origin = self.here("a write beside values from another batch")
        facts = origin or new.origin, old.suspicion or new.suspicion
        return shadow, StorageEntry(new.batch, None, old.is_guess and new.is_guess, *facts)

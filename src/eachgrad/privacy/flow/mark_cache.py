"""Remembering what operators did to marks, since one step is much like the last."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eachgrad.privacy.flow.log import Batch
from eachgrad.privacy.flow.marks import Shadow
from eachgrad.privacy.flow.shadows import StorageEntry

_MOST_BYTES, _MOST_BYTES_EACH, _KEY_BYTES = 1 << 23, 1 << 16, 1 << 10


def plain_batch(entries: Sequence[StorageEntry | None]) -> Batch | None:
    """Their one batch, if some have marks and none is guessed, mixed or large."""
    batch = None
    for entry in filter(None, entries):
        if (
            entry.is_guess
            or entry.origin
            or entry.suspicion
            or (batch or entry.batch) != entry.batch
        ):
            return None
        if entry.shadow is None or len(entry.shadow.data) > _MOST_BYTES_EACH:
            return None
        batch = entry.batch
    return batch


def outline(values: Any) -> tuple[Any, ...]:
    """All that a rule may read of these arguments, if it reads no tensor's values."""
    return tuple(
        [
            (x.shape, x.stride(), x.storage_offset(), x.dtype)
            if isinstance(x, Tensor)
            else outline(x)
            if isinstance(x, list | tuple)
            else x
            if isinstance(x, int)
            else None
            for x in values
        ]
    )


class MarkCache:
    def __init__(self) -> None:
        self._shadows: dict[object, list[Shadow]] = {}
        self._bytes = 0

    def recall(self, key: object) -> list[Shadow] | None:
        return self._shadows.get(key)

    def keep(self, key: object, entries: Sequence[StorageEntry | None]) -> None:
        if all(entries) and plain_batch(entries):
            shadows = [entry.shadow for entry in entries if entry and entry.shadow]
            self._bytes += _KEY_BYTES + sum(len(shadow.data) for shadow in shadows)
            if self._bytes > _MOST_BYTES:
                self._shadows, self._bytes = {}, 0
            self._shadows[key] = shadows

"""Getting batches to an accelerator: through pinned memory, ahead of time, and without a wait."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from eachgrad.internals import tree_map
from eachgrad.privacy.containers import map_tensors
from eachgrad.privacy.data.collation import Collated


def can_pin(device: torch.device) -> bool:
    """Whether copies to it can run from pinned memory. torch pins none for Apple's GPUs."""
    return device.type not in ("cpu", "meta", "mps")


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in nested containers, and any other object that has ``to``."""
    if type(batch) is list:  # The usual batch, for which tree_map takes longer than the move.
        return [to_device(part, device) for part in batch]
    if isinstance(batch, Tensor):
        # Collation makes float64 of Python's floats, and Apple's GPUs have no such type.
        narrows = device.type == "mps" and batch.dtype == torch.float64
        return (batch.float() if narrows else batch).to(device, non_blocking=can_pin(device))
    if hasattr(batch, "to"):
        waits = not (can_pin(device) and _takes_non_blocking(batch.to))
        return batch.to(device) if waits else batch.to(device, non_blocking=True)
    return tree_map(
        lambda leaf: to_device(leaf, device) if hasattr(leaf, "to") else leaf,
        batch,
        is_leaf=lambda value: hasattr(value, "to"),
    )


def _takes_non_blocking(move: Any) -> bool:
    try:
        inspect.signature(move).bind(None, non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True


@dataclass(frozen=True)
class PinnableBatch:
    """A batch on its way from a worker. A DataLoader pins it in a thread, by ``pin_memory``."""

    collated: Collated

    def pin_memory(self) -> "PinnableBatch":
        return PinnableBatch(_pinned(self.collated))


def _pinned(collated: Collated) -> Collated:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor

    return collated._replace(batch=map_tensors(pin, collated.batch))


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Pinning sets up the current device, which would crowd the first one."""
    return torch.accelerator.device_index(device.index) if can_pin(device) else nullcontext()


class Prefetcher(Iterator[Collated]):
    """Batches for ``device``. For an accelerator, they are pinned, and can be fetched early."""

    def __init__(self, batches: Iterator[Collated], device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._ready: Collated | Exception | None = None

    @classmethod
    def of_loader(cls, parcels: DataLoader[Any], device: torch.device) -> Self:
        """The loader gives one parcel at a time, or a list of them."""
        with _current(device):
            lists = (some if isinstance(some, list) else [some] for some in iter(parcels))
            return cls((parcel.collated for some in lists for parcel in some), device)

    def prepare(self) -> bool:
        """Fetch the next batch now, and say if all is well. An error waits for its turn."""
        if self._ready is None and can_pin(self._device):
            try:
                self._ready = self._fetch()
            except Exception as error:
                self._ready = error
        return not isinstance(self._ready, Exception)

    def __next__(self) -> Collated:
        ready, self._ready = self._ready, None
        if isinstance(ready, Exception):
            raise ready
        return self._fetch() if ready is None else ready

    def _fetch(self) -> Collated:
        collated = next(self._batches)
        with _current(self._device):  # Pinning what is pinned already copies nothing.
            return _pinned(collated) if can_pin(self._device) else collated

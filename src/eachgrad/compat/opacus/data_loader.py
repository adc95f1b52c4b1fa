"""A DataLoader of Poisson batches, as Opacus returns one."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    Sampler,
    Subset,
)

from eachgrad import arguments
from eachgrad.compat.opacus.distributed import require_process_group
from eachgrad.errors import InvalidArgument
from eachgrad.privacy.data.batches import Records, dataset_size, require_plain_batches
from eachgrad.privacy.data.collation import Collated, collated, stacked
from eachgrad.privacy.data.held_generators import start_worker
from eachgrad.privacy.data.transfer import PinnableBatch, Prefetcher, can_pin
from eachgrad.privacy.loop.driver import Loop
from eachgrad.privacy.loop.model_call import record_dim
from eachgrad.privacy.mechanism import PoissonSampler, sampling
from eachgrad.privacy.mechanism.keystream import Key, Purpose

__all__ = ["DPDataLoader"]

_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


class _DrawnIndices(Sampler[list[int]]):
    """Gives a DataLoader the indices that the run has drawn for the present epoch."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.drawn: Iterator[list[int]] | None = None

    def __len__(self) -> int:
        return self.length

    def set_epoch(self, epoch: int) -> None:
        """Every epoch's draws are fresh anyway."""

    def __iter__(self) -> Iterator[list[int]]:
        if self.drawn is None:
            raise InvalidArgument(
                "This data loader was rebuilt from the private one, so its batches could not be "
                "followed. Iterate over the loader that make_private returned."
            )
        return self.drawn


class _OneByOne(Subset[Any]):
    """Hides a dataset's ``__getitems__``, in which records could meet unseen."""

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self.dataset[index] for index in indices]


@dataclass(frozen=True)
class _CollateOrEmpty:
    """Gives a batch of no records the structure of any other."""

    records: Records
    batch_dim: int
    random_row: bool

    def __call__(self, rows: list[Any]) -> PinnableBatch:
        """In a worker."""
        if rows:
            return PinnableBatch(collated(self.records.collate_fn, [[row] for row in rows], 1))
        return PinnableBatch(self.batch([]))

    def batch(self, indices: list[int]) -> Collated:
        if indices:
            return self.records.batch(torch.tensor(indices))
        return stacked(self._emptied(self.records.batch(torch.tensor([0])).batch), 0, 1)

    def _emptied(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim:
            if self.random_row:
                return torch.randint_like(value, 2)
            return value.narrow(record_dim(value, self.batch_dim), 0, 0)
        if isinstance(value, Mapping):
            return type(value)({key: self._emptied(item) for key, item in value.items()})  # type: ignore[call-arg]
        if isinstance(value, list | tuple):
            items = [self._emptied(item) for item in value if not isinstance(item, str | bytes)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value


class DPDataLoader(DataLoader[Any]):
    """An epoch is ``int(1 / sample_rate)`` batches, which take each record independently.

    Once it is given to ``make_private``, its batches are that run's, as the returned loader's are.
    With ``distributed``, each rank draws from its own share of the records. ``generator`` only
    seeds the workers.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        sample_rate: float,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **options: Any,
    ) -> None:
        if distributed:
            require_process_group("distributed=True")
        self.distributed = distributed
        self._sampler: sampling.Sampler = PoissonSampler(
            dataset_size(dataset), arguments.sample_rate(sample_rate)
        )
        self._batches = int(round(1 / self._sampler.rate, 6))
        self._draws = _DrawnIndices(self._batches)
        super().__init__(dataset, batch_sampler=self._draws, collate_fn=collate_fn, **options)
        records = Records(dataset, self.collate_fn, views=1)
        self._collate = _CollateOrEmpty(records, 0 if batch_first else 1, rand_on_empty)
        self._loop: Loop | None = None
        self._piece: int | None = None

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader[Any],
        *,
        distributed: bool = False,
        generator: torch.Generator | None = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
    ) -> Self:
        """With as many batches in an epoch as ``data_loader`` has."""
        rate = 1 / batches_per_epoch(data_loader, distributed)
        options = {name: getattr(data_loader, name) for name in _PASSED_ON}
        options["generator"] = generator or data_loader.generator
        return cls(
            data_loader.dataset,
            sample_rate=rate,
            collate_fn=data_loader.collate_fn,
            distributed=distributed,
            batch_first=batch_first,
            rand_on_empty=rand_on_empty,
            **options,
        )

    @property
    def sample_rate(self) -> float:
        return self._sampler.rate

    def _join(self, loop: Loop, piece: int | None = None) -> Self:
        """From now on, give this run's batches, in pieces of at most ``piece`` records."""
        self._loop, self._piece, self._sampler = loop, piece, loop.run.mechanism.sampler
        size = math.ceil(self._sampler.size / loop.run.processes.replicas)
        self._draws.length = max(self._batches, math.ceil(size / (piece or size)))  # A guess.
        return self

    def _in_pieces(self, loop: Loop, piece: int) -> "PrivateLoader":
        pieces = PrivateLoader.from_data_loader(self, distributed=self.distributed)
        pieces._collate = self._collate
        return pieces._join(loop, piece)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._loop is not None:
            return self._loop.epoch(self._batches, self._piece, self._fetch)
        stream = Key.create(None, os.urandom).stream(Purpose.BATCH, 0)
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if self.distributed else (0, 1)
        batches = (self._sampler.draw(stream) for _ in range(self._batches))
        drawn = (batch[batch % ranks == rank].tolist() for batch in batches)
        device = torch.accelerator.current_accelerator(True) if self.pin_memory else None
        return (found.batch for found in self._fetch(drawn, device or torch.device("cpu")))

    def _fetch(self, drawn: Iterator[list[int]], device: torch.device) -> Prefetcher:
        if not self.num_workers:
            return Prefetcher(map(self._collate.batch, drawn), device)
        self._draws.drawn = drawn
        self._fetching_loader.pin_memory = can_pin(device)
        return Prefetcher.of_loader(self._fetching_loader, device)

    @cached_property
    def _fetching_loader(self) -> DataLoader[Any]:
        dataset = self.dataset
        if hasattr(dataset, "__getitems__"):
            dataset = _OneByOne(dataset, range(dataset_size(dataset)))
        options = {name: getattr(self, name) for name in _PASSED_ON}
        options["worker_init_fn"] = partial(start_worker, then=self.worker_init_fn)
        return DataLoader(dataset, batch_sampler=self._draws, collate_fn=self._collate, **options)


class PrivateLoader(DPDataLoader):
    """One that ``make_private`` returned. It stays with its run."""


def batches_per_epoch(loader: DataLoader[Any], distributed: bool) -> int:
    """One over the sample rate, as in Opacus."""
    arguments.instance("data_loader", loader, DataLoader)
    size = dataset_size(loader.dataset)
    if _is_split(loader) and not distributed:
        raise InvalidArgument(
            "data_loader is split among ranks, but each would train on all the records by itself. "
            "Wrap the module in DistributedDataParallel before make_private, and give "
            "DPDataLoader distributed=True."
        )
    if isinstance(loader, DPDataLoader):
        return loader._batches
    require_plain_batches("data_loader", loader.batch_sampler, size, DistributedSampler)
    if len(loader) == 0:
        raise InvalidArgument("data_loader gives no batches. Lower its batch_size.")
    return len(loader)


def _is_split(loader: DataLoader[Any]) -> bool:
    if isinstance(loader, DPDataLoader):
        return loader.distributed
    return type(getattr(loader.batch_sampler, "sampler", None)) is DistributedSampler

"""Fetching records and collating them into batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.checks.collation import Collate, Collated, Record, collated, stacked
from eachgrad.privacy.held_generators import HeldGenerators, start_worker
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.transfer import Ahead, Parcel, can_pin, to_device


class Request(NamedTuple):
    """One micro-batch: its records, and the seed of their random transforms in a seeded run."""

    indices: Tensor
    seed: int | None


def dataset_size(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise InvalidArgument(
            "dataset is a DataLoader, but the trainer must draw the batches itself for ε to hold. "
            "Pass loader.dataset, with collate_fn= and num_workers= if you need them."
        )
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexable or isinstance(dataset, IterableDataset | str):
        raise InvalidArgument(
            f"dataset is a {type(dataset).__name__}, but Poisson sampling needs len(dataset) and "
            "dataset[index]. Use a map-style dataset, a list of records or a tensor."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise InvalidArgument(
            "dataset is a mapping of columns, but dataset[index] must be one record. "
            "Use torch.utils.data.StackDataset(**columns)."
        )
    return len(dataset)


@dataclass(frozen=True)
class Records(Dataset[Any]):
    """A dataset read one record at a time, so that only ``collate_fn`` sees records together."""

    dataset: Any
    collate_fn: Collate | None
    views: int

    def read(self, index: int) -> Record:
        """Each read of a dataset with a random transform is another view of the record."""
        with self._generators.following_the_seed():
            return self._views_of(index)

    def _views_of(self, index: int) -> Record:
        return [self.dataset[index] for _ in range(self.views)]

    @cached_property
    def _generators(self) -> HeldGenerators:
        return HeldGenerators(self.dataset)

    def batch(self, indices: Tensor, seed: int | None = None) -> Collated:
        if self.collate_fn in (None, default_collate):
            batch = _gather(self.dataset, indices.repeat_interleave(self.views))
            if batch is not None:
                return stacked(batch, len(indices), self.views)
        with seeded(seed):
            # Looked for anew, since a transform or its generator may have been replaced.
            with HeldGenerators(self.dataset).following_the_seed():
                records = list(map(self._views_of, indices.tolist()))
            return collated(self.collate_fn, records, self.views)

    def __getitem__(self, request: Request) -> Collated:
        return self.batch(*request)


def _gather(dataset: Any, indices: Tensor) -> Any:
    """The default collation in one call per column, or None if the dataset is not plain tensors."""
    if type(dataset) is Tensor:
        return dataset.index_select(0, to_device(indices, dataset.device))
    if type(dataset) is TensorDataset and all(type(t) is Tensor for t in dataset.tensors):
        return [_gather(column, indices) for column in dataset.tensors]
    if type(dataset) is Subset:
        inner = torch.tensor([int(dataset.indices[index]) for index in indices.tolist()])
        return _gather(dataset.dataset, inner) if inner.min() >= 0 else None
    return None


class Batches:
    """Each step's micro-batches: on demand, or ahead of time for workers and accelerators."""

    def __init__(self, records: Records, workers: int) -> None:
        self._records = records
        self._workers = workers
        self._prefetched: Ahead | None = None
        self._next_step: int | None = None

    def fetch(
        self,
        own: list[Request],
        requests: Callable[[int], list[Request]],
        steps: range,
        device: torch.device,
    ) -> Iterator[tuple[Tensor, Collated]]:
        """Yield the indices and the batch of each of the first step's ``own`` requests.

        Fetching goes on to the ``requests`` of the later ``steps``.
        """
        if not (self._workers or can_pin(device)):
            for request in own:
                yield request.indices, self._records[request]
            return
        if self._prefetched is None or self._next_step != steps.start:
            self._prefetched = self._start((r for s in steps for r in requests(s)), device)
        self._next_step = None  # If this step is abandoned halfway, fetching starts again.
        for request in own:
            yield request.indices, next(self._prefetched)
        self._next_step = steps.start + 1

    def read_ahead(self, end: int) -> None:
        """Fetch the next step's first batch while the device works on this one."""
        if self._next_step == end or not (self._prefetched is None or self._prefetched.prepare()):
            self.stop()  # After an error, that step tries again itself.

    def stop(self) -> None:
        """End the workers, and forget what they have fetched."""
        self._prefetched = None

    def _start(self, requests: Iterator[Request], device: torch.device) -> Ahead:
        if not self._workers:
            return Ahead(map(self._records.__getitem__, requests), device)
        generator = torch.Generator()  # Seeds the workers, and leaves the global state alone.
        generator.seed()
        loader = DataLoader(
            self._records,
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            collate_fn=Parcel,  # type: ignore[arg-type]
            pin_memory=can_pin(device),
            worker_init_fn=start_worker,
            generator=generator,
        )
        return Ahead.of_loader(loader, device)

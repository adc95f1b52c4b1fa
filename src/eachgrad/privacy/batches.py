"""Fetching records and collating them into batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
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
from eachgrad.privacy.randomness import seeded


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


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in nested containers, and any other object that has ``to``."""
    if type(batch) is list:  # The usual batch, for which tree_map takes longer than the move.
        return [to_device(part, device) for part in batch]
    if isinstance(batch, Tensor):
        return batch.to(device)
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


@dataclass(frozen=True)
class Records(Dataset[Any]):
    """A dataset read one record at a time, so that only ``collate_fn`` sees records together."""

    dataset: Any
    collate_fn: Collate | None
    views: int

    def read(self, index: int) -> Record:
        """Each read of a dataset with a random transform is another view of the record."""
        return [self.dataset[index] for _ in range(self.views)]

    def batch(self, indices: Tensor, seed: int | None = None) -> Collated:
        if self.collate_fn in (None, default_collate):
            batch = _gather(self.dataset, indices.repeat_interleave(self.views))
            if batch is not None:
                return stacked(batch, len(indices), self.views)
        with seeded(seed):
            return collated(self.collate_fn, list(map(self.read, indices.tolist())), self.views)

    def __getitem__(self, request: Request) -> Collated:
        return self.batch(*request)


def _gather(dataset: Any, indices: Tensor) -> Any:
    """The default collation in one call per column, or None if the dataset is not plain tensors."""
    if type(dataset) is Tensor:
        return dataset.index_select(0, indices.to(dataset.device))
    if type(dataset) is TensorDataset and all(type(t) is Tensor for t in dataset.tensors):
        return [_gather(column, indices) for column in dataset.tensors]
    if type(dataset) is Subset:
        inner = torch.tensor([int(dataset.indices[index]) for index in indices.tolist()])
        return _gather(dataset.dataset, inner) if inner.min() >= 0 else None
    return None


class Batches:
    """Each step's micro-batches, fetched on demand or, by workers, ahead of time."""

    def __init__(self, records: Records, workers: int) -> None:
        self._records = records
        self._workers = workers
        self._prefetched: Iterator[Any] | None = None
        self._next_step: int | None = None

    def fetch(
        self, own: list[Request], requests: Callable[[int], list[Request]], step: int, end: int
    ) -> Iterator[tuple[Tensor, Collated]]:
        """Yield the indices and the batch of each of this step's ``own`` requests.

        Workers go on to the ``requests`` of later steps, which stop at ``end``.
        """
        if not self._workers:
            for request in own:
                yield request.indices, self._records[request]
            return
        if self._prefetched is None or self._next_step != step:
            self._prefetched = self._start(r for s in range(step, end) for r in requests(s))
        self._next_step = None  # If this step is abandoned halfway, the workers start again.
        for request in own:
            yield request.indices, next(self._prefetched)
        self._next_step = step + 1
        if self._next_step == end:
            self.stop()

    def stop(self) -> None:
        """End the workers, and forget what they have fetched."""
        self._prefetched = None

    def _start(self, requests: Iterator[Request]) -> Iterator[Any]:
        generator = torch.Generator()  # Seeds the workers, and leaves the global state alone.
        generator.seed()
        loader = DataLoader(
            self._records,
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            collate_fn=_unchanged,
            generator=generator,
        )
        return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch

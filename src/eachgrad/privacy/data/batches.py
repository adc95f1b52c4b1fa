"""Fetching records and collating them into batches."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.privacy.data.collation import (
    BatchNotes,
    Collate,
    Collated,
    PersonInPass,
    Record,
    collated,
    stacked,
)
from eachgrad.privacy.data.held_generators import HeldGenerators, start_worker
from eachgrad.privacy.data.transfer import PinnableBatch, Prefetcher, can_pin, to_device
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.randomness import seeded


class Request(NamedTuple):
    """Records to read together, and the seed of their random transforms in a seeded run."""

    indices: Tensor
    seed: int | None = None
    members: tuple[PersonInPass, ...] = ()  # For people, the items to read.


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


def require_plain_batches(name: str, batcher: Any, size: int, *also: type) -> None:
    """Refuse a batch sampler that prefers some items, or leaves some out. ``also`` do neither."""
    sampler: Any = batcher.sampler if type(batcher) is BatchSampler else batcher
    is_plain = type(sampler) in (RandomSampler, SequentialSampler, *also)
    is_plain &= batcher is not sampler and not getattr(sampler, "replacement", False)
    if is_plain and len(getattr(sampler, "dataset", sampler)) == size:
        return
    raise InvalidArgument(
        f"{name} draws its batches with {type(sampler).__name__}, which Poisson sampling cannot "
        "imitate. Build it with only batch_size and shuffle; for part of a dataset, use Subset."
    )


@dataclass(frozen=True)
class Records(Dataset[Any]):
    """A dataset read one record at a time, so that only ``collate_fn`` sees records together."""

    dataset: Any
    collate_fn: Collate | None
    views: int
    micro_batch: int | None = None

    unit: ClassVar[str] = "records"

    @property
    def size(self) -> int:
        return len(self.dataset)

    @property
    def most_in_a_pass(self) -> int:
        return self.micro_batch or sys.maxsize

    def settings(self) -> dict[str, object]:
        """What a resumed run must share with the saved one, for ε to be of the same records."""
        return {"len(dataset)": self.size}

    def grouping(self) -> object:
        """Which items share a record. Ranks compare it. It is private, so it is never saved."""
        return None

    def require_size(self, size: int) -> None:
        if len(self.dataset) != size:
            raise EachgradError(
                f"The dataset had {size} records and now has {len(self.dataset)}. Keep it fixed "
                "for the whole run."
            )

    def requests(self, indices: Tensor, stream: Stream) -> list[Request]:
        """How to read the records that were drawn from ``stream``."""
        pieces = indices.split(self.micro_batch) if self.micro_batch else [indices]
        return [Request(piece) for piece in pieces if len(piece)]

    def sample(self, requests: list[Request]) -> Request:
        """The one to check a step on, even if it has none."""
        return requests[0]._replace(seed=None) if requests else Request(torch.tensor([0]))

    def alone(self, index: int, notes: BatchNotes) -> Request:
        """One record of the batch that has these notes."""
        return Request(torch.tensor([index]))

    def to_compare(self, indices: list[int], notes: BatchNotes, least: int) -> list[Record]:
        """A batch's records, and others if they are too few to compare."""
        return list(map(self.read, chain(indices, self._others(indices, least))))

    def _others(self, indices: list[int], least: int) -> Iterator[int]:
        others = (index for index in range(self.size) if index not in indices)
        return islice(others, max(0, least - len(indices)))

    def read(self, index: int) -> Record:
        """Each read of a dataset with a random transform is another view of the record."""
        with self._generators.following_the_seed():
            return self._views_of(index)

    def first_rows(self) -> list[Any]:
        """What ``collate_fn`` gets of the first item."""
        return self.read(0)[:1]

    def _views_of(self, index: int) -> Record:
        return [self.dataset[index] for _ in range(self.views)]

    @cached_property
    def _generators(self) -> HeldGenerators:
        return HeldGenerators(self.dataset)

    def batch(self, indices: Tensor, seed: int | None = None) -> Collated:
        if (batch := self._gathered(indices)) is not None:
            return stacked(batch, len(indices), self.views)
        with seeded(seed):
            with self._reading():
                records = list(map(self._views_of, indices.tolist()))
            return collated(self.collate_fn, records, self.views)

    def _gathered(self, items: Tensor) -> Any:
        if self.collate_fn not in (None, default_collate):
            return None
        return _gather(self.dataset, items.repeat_interleave(self.views))

    def _reading(self) -> AbstractContextManager[None]:
        # Looked for anew, since a transform or its generator may have been replaced.
        return HeldGenerators(self.dataset).following_the_seed()

    def passes(self, request: Request) -> list[Collated]:
        return [self.batch(request.indices, request.seed)]

    def __getitem__(self, request: Request) -> list[Collated]:
        passes = self.passes(request)
        for batch in passes[:-1]:
            batch.notes.ends_request = False
        return passes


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


def _parcels(batches: list[Collated]) -> list[PinnableBatch]:
    return list(map(PinnableBatch, batches))


class Batches:
    """Each step's micro-batches: on demand, or ahead of time for workers and accelerators."""

    def __init__(self, records: Records, workers: int) -> None:
        self._records = records
        self._workers = workers
        self._prefetched: Prefetcher | None = None
        self._next_step: int | None = None

    def fetch(
        self,
        own: list[Request],
        requests: Callable[[int], list[Request]],
        steps: range,
        device: torch.device,
    ) -> Iterator[tuple[Request, Collated]]:
        """Yield the batches of each of the first step's ``own`` requests, beside that request.

        Fetching goes on to the ``requests`` of the later ``steps``.
        """
        if not (self._workers or can_pin(device)):
            for request in own:
                yield from ((request, batch) for batch in self._records[request])
            return
        if self._prefetched is None or self._next_step != steps.start:
            self._prefetched = self._start((r for s in steps for r in requests(s)), device)
        self._next_step = None  # If this step is abandoned halfway, fetching starts again.
        for request in own:
            for batch in self._prefetched:
                yield request, batch
                if batch.notes.ends_request:
                    break
        self._next_step = steps.start + 1

    def read_ahead(self, end: int) -> None:
        """Fetch the next step's first batch while the device works on this one."""
        if self._next_step == end or not (self._prefetched is None or self._prefetched.prepare()):
            self.stop()  # After an error, that step tries again itself.

    def stop(self) -> None:
        """End the workers, and forget what they have fetched."""
        self._prefetched = None

    def _start(self, requests: Iterator[Request], device: torch.device) -> Prefetcher:
        if not self._workers:
            return Prefetcher(chain.from_iterable(map(self._records.__getitem__, requests)), device)
        generator = torch.Generator()  # Seeds the workers, and leaves the global state alone.
        generator.seed()
        loader = DataLoader(
            self._records,
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            collate_fn=_parcels,
            pin_memory=can_pin(device),
            worker_init_fn=start_worker,
            generator=generator,
        )
        return Prefetcher.of_loader(loader, device)

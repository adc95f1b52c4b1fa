"""A DataLoader of Poisson batches, as Opacus returns one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
)

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.batches import Records, dataset_size
from eachgrad.privacy.checks.collation import Collated, collated, stacked
from eachgrad.privacy.loop.driver import Loop
from eachgrad.privacy.loop.model_call import record_dim

_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


class _Draws(Sampler[list[int]]):
    """Gives a DataLoader the indices that the run has drawn for the present epoch."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.drawn: Iterator[list[int]] | None = None

    def __len__(self) -> int:
        return self._length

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
class _Collate:
    """Gives a batch of no records the structure of any other."""

    records: Records
    batch_dim: int
    random_row: bool

    def __call__(self, rows: list[Any]) -> Collated:
        if rows:
            return collated(self.records.collate_fn, [[row] for row in rows], 1)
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


class PoissonLoader(DataLoader[Any]):
    """An epoch is ``batches`` batches, each cut into pieces of at most ``piece`` records."""

    def __init__(
        self,
        like: DataLoader[Any],
        loop: Loop,
        batches: int,
        batch_dim: int,
        random_row: bool,
        piece: int | None = None,
    ) -> None:
        size = loop.run.mechanism.sampler.size
        # With pieces, the length is a guess.
        self._draws = _Draws(max(batches, math.ceil(size / (piece or size))))
        self._options = {name: getattr(like, name) for name in _PASSED_ON}
        super().__init__(
            like.dataset, batch_sampler=self._draws, collate_fn=like.collate_fn, **self._options
        )
        self.loop, self.batches, self._piece = loop, batches, piece
        self._collate = _Collate(loop.run.records, batch_dim, random_row)

    @property
    def sample_rate(self) -> float:
        return self.loop.run.mechanism.sampler.rate

    def in_pieces(self, piece: int) -> Self:
        collate = self._collate
        return type(self)(
            self, self.loop, self.batches, collate.batch_dim, collate.random_row, piece
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.loop.epoch(self.batches, self._piece, self._fetch)

    def _fetch(self, drawn: Iterator[list[int]]) -> Iterator[Collated]:
        if not (self.num_workers or self.pin_memory):
            batch = self.loop.run.records.batch
            return (
                batch(torch.tensor(indices)) if indices else self._collate([]) for indices in drawn
            )
        self._draws.drawn = drawn
        return iter(self._fetching_loader)

    @cached_property
    def _fetching_loader(self) -> DataLoader[Any]:
        dataset = self.dataset
        if hasattr(dataset, "__getitems__"):
            dataset = _OneByOne(dataset, range(dataset_size(dataset)))
        return DataLoader(
            dataset, batch_sampler=self._draws, collate_fn=self._collate, **self._options
        )


def batches_per_epoch(loader: DataLoader[Any]) -> int:
    """One over the sample rate, as in Opacus."""
    size = dataset_size(loader.dataset)
    if isinstance(loader, PoissonLoader):
        return loader.batches
    _check_sampler(loader, size)
    if len(loader) == 0:
        raise InvalidArgument("data_loader gives no batches. Lower its batch_size.")
    return len(loader)


def _check_sampler(loader: DataLoader[Any], size: int) -> None:
    batcher = loader.batch_sampler
    if type(batcher) is BatchSampler:
        sampler = batcher.sampler
        shuffles = type(sampler) is RandomSampler and not sampler.replacement
        if (shuffles or type(sampler) is SequentialSampler) and len(sampler) == size:  # type: ignore[arg-type]
            return
    found = batcher.sampler if type(batcher) is BatchSampler else batcher
    raise InvalidArgument(
        f"data_loader draws its batches with {type(found).__name__}, which Poisson sampling cannot "
        "imitate. Build it with only batch_size and shuffle; for part of a dataset, use Subset."
    )

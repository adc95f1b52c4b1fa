"""A DataLoader of Poisson batches, which issues a ticket for each batch that it hands out."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler, SequentialSampler

from eachgrad.compat.opacus._tensors import record_dim
from eachgrad.errors import InvalidArgument
from eachgrad.privacy.batches import dataset_size
from eachgrad.privacy.keystream import Stream

_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


@dataclass(frozen=True, eq=False)
class Ticket:
    """The right to one ``optimizer.step()``. ε holds only if each step has a fresh batch."""

    indices: list[int]
    batch: object  # The same object for all the pieces of one Poisson batch.
    last: bool


class Tickets:
    """The tickets that have been issued and not yet used."""

    def __init__(self) -> None:
        self.open: deque[Ticket] = deque()

    def newest_has(self, records: int) -> bool:
        return bool(self.open) and len(self.open[-1].indices) == records

    def take(self, fits: Callable[[int], bool]) -> Ticket | None:
        """Use up a ticket whose size fits: the newest, or, for a loop that reads ahead, another."""
        for ticket in reversed(self.open):
            if fits(len(ticket.indices)):
                self.open.remove(ticket)
                return ticket
        return None


class PoissonSampler(Sampler[list[int]]):
    """An epoch is ``1 / sample_rate`` batches, each cut into pieces of at most ``piece``."""

    def __init__(
        self, size: int, batches: int, stream: Callable[[], Stream], piece: int | None = None
    ) -> None:
        self.size, self.batches, self.stream, self.piece = size, batches, stream, piece
        self.drawn: Iterator[Ticket] | None = None

    def __len__(self) -> int:
        """With pieces, an estimate."""
        return max(self.batches, math.ceil(self.size / (self.piece or self.size)))

    def __iter__(self) -> Iterator[list[int]]:
        return (ticket.indices for ticket in self.drawn or self.draw())

    def draw(self) -> Iterator[Ticket]:
        stream = self.stream()
        for _ in range(self.batches):
            indices, batch = stream.poisson_sample(self.size, 1 / self.batches), object()
            count = max(1, math.ceil(len(indices) / (self.piece or self.size)))
            for number, piece in enumerate(indices.tensor_split(count), 1):
                yield Ticket(piece.tolist(), batch, last=number == count)


@dataclass(frozen=True)
class CollateOrEmpty:
    """Collates as usual, and gives a batch of no records the structure of any other."""

    collate_fn: Callable[[list[Any]], Any]
    dataset: Any
    batch_dim: int
    random_row: bool

    def __call__(self, records: list[Any]) -> Any:
        if records:
            return self.collate_fn(records)
        return self._emptied(self.collate_fn([self.dataset[0]]))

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
    """Takes each record with probability ``1 / len(loader)``, as Opacus does."""

    def __init__(
        self, like: DataLoader[Any], sampler: PoissonSampler, collate_fn: Any, tickets: Tickets
    ) -> None:
        options = {name: getattr(like, name) for name in _PASSED_ON}
        super().__init__(like.dataset, batch_sampler=sampler, collate_fn=collate_fn, **options)
        self._poisson, self.tickets = sampler, tickets

    @classmethod
    def replacing(
        cls, loader: DataLoader[Any], stream: Callable[[], Stream], batch_dim: int, random_row: bool
    ) -> Self:
        size = dataset_size(loader.dataset)
        if isinstance(loader, PoissonLoader):
            collate_fn = loader.collate_fn.collate_fn  # type: ignore[union-attr]
            batches = loader._poisson.batches
        else:
            _check_sampler(loader, size)
            collate_fn, batches = loader.collate_fn, len(loader)
        if batches == 0:
            raise InvalidArgument("data_loader gives no batches. Lower its batch_size.")
        collate = CollateOrEmpty(collate_fn, loader.dataset, batch_dim, random_row)
        return cls(loader, PoissonSampler(size, batches, stream), collate, Tickets())

    @property
    def sample_rate(self) -> float:
        return 1 / self._poisson.batches

    def in_pieces(self, piece: int) -> Self:
        whole = self._poisson
        sampler = PoissonSampler(whole.size, whole.batches, whole.stream, piece)
        return type(self)(self, sampler, self.collate_fn, self.tickets)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Workers read the sampler ahead of the loop, so each side gets its own view of the draws.
        tickets, self._poisson.drawn = itertools.tee(self._poisson.draw())
        try:
            batches = super().__iter__()
        finally:
            self._poisson.drawn = None
        self.tickets.open.clear()
        for batch, ticket in zip(batches, tickets, strict=True):
            if self._poisson.piece is not None:
                self.tickets.open.clear()  # A piece must never be taken for one of another batch.
            self.tickets.open.append(ticket)
            yield batch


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

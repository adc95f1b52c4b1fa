"""The messages of a fully sharded step. Each follows a vote, so they match on every rank.

A rank says what it is waiting for: a unit's weights, a turn to hand in some sums, or nothing. All
ranks then send the same message, whether they need it or not. Weights come first, so ranks that ran
extra passes catch up before the next sums go out, and the ranks mostly want the same thing.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from eachgrad.parallel.collectives import pad_along
from eachgrad.parallel.fsdp.units import Unit, Weight
from eachgrad.parallel.ranks import Ranks, resized
from eachgrad.precision import wide_dtype

BUNDLE_VALUES = 1 << 22  # The most in one message, unless a single weight has more.

# torch 2.13 renames these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Bundle:
    """Weights that travel in one message, which has a row of equal length for each rank."""

    def __init__(self, weights: list[Weight], dtype: torch.dtype, ranks: Ranks) -> None:
        self.weights, self._dtype, self._ranks = weights, dtype, ranks
        self._shapes = [  # Of each weight's largest shard.
            resized(w.parameter.shape, w.dim, -(-w.parameter.shape[w.dim] // ranks.size))
            for w in weights
        ]
        self._lengths = list(map(prod, self._shapes))

    def zeros(self, *rows: int) -> Tensor:
        device = self._ranks.device_for()
        return torch.zeros(*rows, sum(self._lengths), dtype=self._dtype, device=device)

    def _parts(self, message: Tensor) -> Iterator[tuple[Weight, Tensor]]:
        parts = message.split_with_sizes(self._lengths, -1)
        for weight, part, shape in zip(self.weights, parts, self._shapes, strict=True):
            yield weight, part.view(*part.shape[:-1], *shape)

    def shards(self, row: Tensor) -> Iterator[tuple[Weight, Tensor]]:
        for weight, part in self._parts(row):
            yield weight, part.narrow(weight.dim, 0, weight.local.shape[weight.dim])

    def _by_rank(self, padded: Tensor, dim: int) -> Tensor:
        size = self._ranks.size
        rows: Tensor = padded.unflatten(dim, (size, padded.shape[dim] // size))
        return rows.movedim(dim, 0)

    def all_gather(self) -> Tensor:
        row, message = self.zeros(), self.zeros(self._ranks.size)
        for weight, shard in self.shards(row):
            shard.copy_(weight.local)
        _all_gather(message.view(-1).view(torch.uint8), row.view(torch.uint8), self._ranks.group)
        return message

    def wholes(self, message: Tensor) -> Iterator[tuple[Weight, Tensor]]:
        """Each in memory of its own."""
        for weight, rows in self._parts(message):
            dim, shape = weight.dim, weight.parameter.shape
            padded = rows.new_empty(resized(shape, dim, len(rows) * rows.shape[dim + 1]))
            self._by_rank(padded, dim).copy_(rows)
            yield weight, padded.narrow(dim, 0, shape[dim])

    def reduce_scatter(self, sums: dict[Weight, Tensor]) -> Tensor:
        """This rank's row of the total. It empties ``sums``; a missing one is zero."""
        row, message = self.zeros(), self.zeros(self._ranks.size)
        for weight, rows in self._parts(message):
            if weight in sums:
                dim, whole = weight.dim, sums.pop(weight)
                gap = len(rows) * rows.shape[dim + 1] - whole.shape[dim]
                rows.copy_(self._by_rank(pad_along(whole, dim, 0, gap) if gap else whole, dim))
        _reduce_scatter(row, message.view(-1), group=self._ranks.group)
        return row


def _bundles(dtypes: Iterable[tuple[Weight, torch.dtype]], ranks: Ranks) -> Iterator[_Bundle]:
    for dtype, pairs in groupby(dtypes, lambda pair: pair[1]):
        weights: list[Weight] = []
        values = 0
        for weight, _ in pairs:
            if weights and values + weight.parameter.numel() > BUNDLE_VALUES:
                yield _Bundle(weights, dtype, ranks)
                weights, values = [], 0
            weights.append(weight)
            values += weight.parameter.numel()
        yield _Bundle(weights, dtype, ranks)


class ShardExchange:
    """Every rank must end with ``finish``. A wish is +1 + a unit's number, or -1 - a bundle's."""

    def __init__(self, units: Sequence[Unit], trained: Sequence[Weight], ranks: Ranks) -> None:
        self._ranks, self._wishes = ranks, {unit: 1 + n for n, unit in enumerate(units)}
        self._weights = [list(_bundles(((w, w.dtype) for w in u.weights), ranks)) for u in units]
        self._sums = list(_bundles(((w, wide_dtype(w.parameter.dtype)) for w in trained), ranks))
        self._totals: dict[_Bundle, Tensor] = {}

    @property
    def groups(self) -> list[list[Weight]]:
        """The trained weights, as ``add`` takes them."""
        return [bundle.weights for bundle in self._sums]

    def gather(self, unit: Unit) -> dict[Weight, Tensor]:
        return self._serve_until(self._wishes[unit], {})

    def add(self, group: int, sums: dict[Weight, Tensor]) -> None:
        """Add whole tensors to the total, of which each rank keeps its shards."""
        self._serve_until(-1 - group, sums)

    def finish(self) -> None:
        self._serve_until(0, {})

    def totals(self, replicas: Ranks | None) -> Mapping[Weight, Tensor]:
        """This rank's shards of all that was added, here and in the other replicas."""
        found: dict[Weight, Tensor] = {}
        for bundle in self._sums:
            row = self._totals.pop(bundle) if bundle in self._totals else bundle.zeros()
            if replicas is not None:
                dist.all_reduce(row, group=replicas.group)
            found.update(bundle.shards(row))
        return found

    def _serve_until(self, own: int, sums: dict[Weight, Tensor]) -> dict[Weight, Tensor]:
        while True:
            votes = torch.zeros(self._ranks.size, dtype=torch.int64, device="cpu")
            votes[self._ranks.rank] = own
            wishes = set(self._ranks.combined(votes).tolist()) - {0}
            granted = sorted(wish for wish in wishes if wish > 0) or sorted(wishes)[-1:]
            wholes: dict[Weight, Tensor] = {}
            for wish in granted:
                if wish < 0:
                    self._reduce(self._sums[-1 - wish], sums if wish == own else {})
                for bundle in self._weights[wish - 1] if wish > 0 else ():
                    message = bundle.all_gather()
                    wholes.update(bundle.wholes(message) if wish == own else ())
            if own in granted or not wishes:
                return wholes

    def _reduce(self, bundle: _Bundle, sums: dict[Weight, Tensor]) -> None:
        row = bundle.reduce_scatter(sums)
        self._totals[bundle] = self._totals[bundle].add_(row) if bundle in self._totals else row

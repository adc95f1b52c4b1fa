"""The terms of ragged gradients, and their buckets: samples that can be padded together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.forms import base
from eachgrad.forms.base import Form, flat
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Moved
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.rows import Rows
from eachgrad.forms.standardised import Standardised
from eachgrad.kernels.cpu import ragged_gram
from eachgrad.kernels.devices import chunk_values
from eachgrad.kernels.indices import sent

Indices: TypeAlias = NDArray[np.int64]

_SMALLEST_SHARE = 0.875  # Of its bucket's largest sample, that a sample holds.
_SMALL_TERM = 8  # Times as many values in its factors as in its gradient.
_ALONE = 2**16  # Values of a sample that is worth a call of its own, and so is not gathered.
_FREE_PADDING = 2**17  # Values that cost less than one more bucket's calls would.


@dataclass(frozen=True, eq=False)
class Part:
    """``form[k]`` is one term of the gradient of sample ``owners[k]``."""

    form: Form
    owners: Indices

    @cached_property
    def index(self) -> Tensor:
        return self._tensor(self.owners)

    @property
    def values_each(self) -> int:
        return sum(map(Tensor.numel, self.form.tensors())) // len(self.owners)

    @cached_property
    def groups(self) -> tuple[Indices, Indices, Indices]:
        """The terms in their owners' order, the samples that have any, and where theirs begin."""
        order = np.argsort(self.owners, kind="stable")
        ordered = self.owners[order]
        starts = np.flatnonzero(np.diff(ordered, prepend=-1, append=-1))
        return order, ordered[starts[:-1]], starts

    def spans(self, samples: Indices) -> tuple[Indices, Indices]:
        """Where each sample's terms begin in that order, and how many it has."""
        _, members, starts = self.groups
        first, last = (starts[members.searchsorted(samples, side)] for side in ("left", "right"))
        return first, last - first

    def sums(self, values: Tensor, count: int) -> Tensor:
        """One value for each term, added up by owner. It is much faster than ``index_add``."""
        order = np.argsort(self.owners, kind="stable")
        starts = self.owners[order].searchsorted(np.arange(count))
        bags = order[starts[0] :], starts - starts[0]
        terms, offsets = (sent(indices, values.device) for indices in bags)
        sums = F.embedding_bag(terms, flat(values), offsets, mode="sum")
        return sums.view(count, *values.shape[1:])

    def weighted_sums(self, weights: Tensor | None) -> Iterator[Tensor]:
        """A chunk of terms at a time, since weighting copies a factor."""
        each = None if weights is None else weights[self.index].to(self.form.dtype)
        # Each chunk's result is as large as the parameter, so the chunk must be no smaller.
        values = self.values_each // -(-prod(self.form.shape) // base.CHUNK_VALUES)
        for terms in base.chunks(len(self.owners), values, self.form.device):
            yield self.form.select(terms).weighted_sum(None if each is None else each[terms])

    def taken(self, terms: Indices, owners: Indices) -> "Part":
        index = self._tensor(terms)
        return Part(self.form.map(lambda tensor: tensor.index_select(0, index)), owners)

    def padded(self, samples: Indices) -> Form:
        """The gradients of ``samples``, each with as many terms as the largest has."""
        leaf, (first, sizes) = leaf_of(self.form), self.spans(samples)
        places = np.arange(max(sizes.max(), 1))
        terms = self.groups[0].take(first[:, None] + places, mode="clip").ravel()
        absent = np.flatnonzero(places >= sizes[:, None])
        if len(absent) or (np.diff(terms) != 1).any():
            index, gaps = self._tensor(terms), self._tensor(absent)
            form = self.form.map(lambda t: t.index_select(0, index).index_fill_(0, gaps, 0))
        else:
            form = self.form.select(slice(terms[0], terms[-1] + 1))
        if len(places) == 1:
            return form
        if isinstance(leaf, Outer):
            return form.map(
                lambda t: t.unflatten(0, (len(samples), -1)).movedim(1, -3).flatten(-3, -2)
            )
        if isinstance(leaf, (Rows, Patches)):
            return form.map(lambda t: t.unflatten(0, (len(samples), -1)).flatten(1, 2))
        return Dense(form.dense().unflatten(0, (len(samples), -1)).sum(1))

    def written_out(self) -> Dense | None:
        """Each term's gradient, where that is cheaper than gathering the factors by sample."""
        form, size = self.form, prod(self.form.shape)
        if isinstance(form, Outer) and form.positions == 1 and size <= self.values_each:
            return Dense(form.left.mT.to(form.dtype) * form.right)
        is_small = size * (1 if len(self.owners) == 1 else _SMALL_TERM) <= self.values_each
        return Dense(form.dense()) if is_small else None

    def tuned_norms(self) -> tuple[Indices, Tensor] | None:
        """The samples that suit the host's kernel, which pads none, and their squared norms."""
        if not isinstance(self.form, Outer) or self.form.left.shape[1:-1] != (1,):
            return None
        left, right = self.form.left[:, 0], self.form.right[:, 0]
        order, members, starts = self.groups
        spans = np.stack([starts[:-1], np.diff(starts)], 1)
        if not (suits := spans[:, 1] <= ragged_gram.most_positions(left, right)).any():
            return None

        def factors(doubtful: Tensor) -> tuple[Tensor, Tensor]:
            first, second = self.padded(members[suits][doubtful.numpy()]).tensors()
            return first, second

        return members[suits], ragged_gram.squared_norms(left, right, order, spans[suits], factors)

    def _tensor(self, values: Indices) -> Tensor:
        return sent(values, self.form.device)


def leaf_of(form: Form) -> Form:
    return leaf_of(form.inner) if isinstance(form, (Moved, Standardised)) else form


def buckets(parts: Sequence[Part], count: int) -> list[tuple[Indices, list[Part]]]:
    """Each bucket's samples, which have terms in the same parts and hold about as much."""
    sizes, kinds, fresh = np.zeros(count, int), np.zeros(count, int), 1
    for part in parts:
        _, members, starts = part.groups
        sizes[members] += np.diff(starts) * max(part.values_each, 1)
        kinds[members] = fresh + np.unique(kinds[members], return_inverse=True)[1]
        fresh += len(members)
    parts_of: dict[int, list[Part]] = defaultdict(list)
    for part in parts:
        for kind in np.unique(kinds[part.groups[1]]).tolist():
            parts_of[kind].append(part)
    order = np.lexsort((sizes, kinds))
    return [
        (np.sort(alike[run]), parts_of[kind])
        for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)
        if (kind := int(kinds[alike[0]]))
        for run in _runs(sizes[alike], parts[0].form.device)
    ]


def _runs(sizes: Indices, device: torch.device) -> Iterator[slice]:
    """Cut ascending sizes into runs that need little padding, each within a chunk."""
    most, free, alone = (
        chunk_values(n, device) for n in (base.CHUNK_VALUES, _FREE_PADDING, _ALONE)
    )
    stop = len(sizes)
    while stop:
        largest = int(sizes[stop - 1])
        smaller = sizes[max(stop - max(most // largest, 1), 0) : stop][::-1]
        is_cheap = ((largest - smaller).cumsum() <= free) | (smaller >= _SMALLEST_SHARE * largest)
        length = 1 if largest >= alone else int(is_cheap.sum())
        yield slice(stop - length, stop)
        stop -= length

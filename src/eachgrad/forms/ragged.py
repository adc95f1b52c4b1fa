"""Per-sample gradients where samples own different numbers of rows, tokens or images."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.forms import base
from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Moved, Reshape, move
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.rows import Rows
from eachgrad.forms.standardised import Standardised
from eachgrad.forms.total import Total, combine
from eachgrad.kernels.devices import chunk_values
from eachgrad.kernels.indices import sent

Indices: TypeAlias = NDArray[np.int64]

_SMALLEST_SHARE = 0.875  # Of its bucket's largest sample, that a sample holds.
_FREE_PADDING = 2**17  # Values that cost less than one more bucket's calls would.


@dataclass(frozen=True, eq=False)
class Part:
    """``form[k]`` is one term of the gradient of sample ``owners[k]``."""

    form: Form
    owners: Indices

    @cached_property
    def index(self) -> Tensor:
        return self._tensor(self.owners)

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

    def _tensor(self, values: Indices) -> Tensor:
        return sent(values, self.form.device)


@dataclass(frozen=True)
class Ragged(Form):
    """``G[n]`` is the sum of the terms that sample n owns. Build it with ``pooled``.

    What is linear in G comes from the terms as they lie. For the rest, samples of about one size
    are padded together, a bucket at a time. Unlike other forms' tensors, these have one entry for
    each term, so no other form may wrap this one: ``through`` goes inside it.
    """

    parts: tuple[Part, ...]
    samples: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].form.shape

    @property
    def count(self) -> int:
        return self.samples

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, (part.form.dtype for part in self.parts))

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.form.tensors()]

    def through(self, change: Callable[[Form], Form]) -> "Ragged":
        """Apply a linear map of forms."""
        return replace(self, parts=tuple(Part(change(p.form), p.owners) for p in self.parts))

    def map(self, change: PerSampleMap) -> Form:
        return self.through(lambda form: form.map(change))

    def scaled(self, factor: float) -> Form:
        return self.through(lambda form: form.scaled(factor))

    def describe(self) -> tuple[str, str]:
        name, kernel = next(self._buckets())[1].describe()
        return f"ragged {name}", kernel

    def select(self, samples: slice | Tensor) -> Form:
        if isinstance(samples, slice):
            chosen = np.arange(*samples.indices(self.count))
        else:
            chosen = np.arange(self.count)[samples.tolist()]
        parts = []
        for part in self.parts:
            first, sizes = part.spans(chosen)
            if sizes.any():
                owners = np.arange(len(chosen)).repeat(sizes)
                places = np.arange(len(owners)) + (first - sizes.cumsum() + sizes)[owners]
                parts.append(part.taken(part.groups[0][places], owners))
        return Ragged(tuple(parts), len(chosen)) if parts else _zeros(self, len(chosen))

    def compacted(self) -> Form:
        if len(self.parts) == 1 and len(self.parts[0].owners) == 1:
            return self.through(lambda form: form.compacted())
        held = sum(map(Tensor.numel, self.tensors()))
        return Dense(self.dense()) if self.count * prod(self.shape) <= held else self

    def padded(self) -> Form:
        """An ordinary form, in which every sample is as large as the largest."""
        return combine([part.padded(np.arange(self.count)) for part in self.parts])

    def dense(self) -> Tensor:
        return self._by_sample(lambda form: form.dense(), self.shape)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        return self._by_sample(lambda form: form.squared_norms(keep), ())

    def sum_of_squares(self) -> Tensor:
        return self._total(form.sum_of_squares() for _, form in self._buckets())

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return self._total(
            p.form.weighted_sum(None if weights is None else weights[p.index].to(p.form.dtype))
            for p in self.parts
        )

    def dot(self, direction: Tensor) -> Tensor:
        total = direction.new_zeros(self.count)
        for part in self.parts:
            total.index_add_(0, part.index, part.form.dot(direction.to(part.form.dtype)).to(total))
        return total

    def _total(self, terms: Iterator[Tensor]) -> Tensor:
        return reduce(Tensor.add_, terms, next(terms).to(self.dtype))

    def _by_sample(self, read: Callable[[Form], Tensor], shape: tuple[int, ...]) -> Tensor:
        results = self.tensors()[0].new_zeros(self.count, *shape, dtype=self.dtype)
        for samples, form in self._buckets():
            results.index_copy_(0, self.parts[0]._tensor(samples), read(form).to(results))
        return results

    def _buckets(self) -> Iterator[tuple[Indices, Form]]:
        for samples, parts in self._plan:
            yield samples, combine([part.padded(samples) for part in parts])

    @cached_property
    def _plan(self) -> list[tuple[Indices, list[Part]]]:
        """Each bucket's samples, which have terms in the same parts and hold about as much."""
        sizes, kinds, fresh = np.zeros(self.count, int), np.zeros(self.count, int), 1
        for part in self.parts:
            _, members, starts = part.groups
            values = sum(map(Tensor.numel, part.form.tensors())) // len(part.owners)
            sizes[members] += np.diff(starts) * max(values, 1)
            kinds[members] = fresh + np.unique(kinds[members], return_inverse=True)[1]
            fresh += len(members)
        parts_of: dict[int, list[Part]] = defaultdict(list)
        for part in self.parts:
            for kind in np.unique(kinds[part.groups[1]]).tolist():
                parts_of[kind].append(part)
        order = np.lexsort((sizes, kinds))
        return [
            (np.sort(alike[run]), parts_of[kind])
            for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)
            if (kind := int(kinds[alike[0]]))
            for run in _runs(sizes[alike], self.device)
        ]


def _runs(sizes: Indices, device: torch.device) -> Iterator[slice]:
    """Cut ascending sizes into runs that need little padding, each within a chunk."""
    most, free = chunk_values(base.CHUNK_VALUES, device), chunk_values(_FREE_PADDING, device)
    stop = len(sizes)
    while stop:
        largest = int(sizes[stop - 1])
        smaller = sizes[max(stop - max(most // largest, 1), 0) : stop][::-1]
        is_cheap = ((largest - smaller).cumsum() <= free) | (smaller >= _SMALLEST_SHARE * largest)
        length = int(is_cheap.sum())
        yield slice(stop - length, stop)
        stop -= length


def pooled(form: Form, owners: Indices, count: int) -> Form:
    """``count`` gradients: the sums of ``form[k]`` by ``owners[k]``, without negative owners."""
    part = Part(form, owners)
    if len(kept := np.flatnonzero(owners >= 0)) < len(owners):
        part = part.taken(kept, owners[kept])
    if not len(kept):
        return _zeros(form, count)
    if isinstance(form, Dense) and len(kept) >= count:
        sums = form.grads.new_zeros(count, *form.shape, dtype=form.dtype)
        return Dense(sums.index_add_(0, part.index, part.form.dense()))
    terms = part.form.parts if isinstance(part.form, Total) else [part.form]
    return Ragged(tuple(Part(term, part.owners) for term in terms), count)


def added(forms: Sequence[Form]) -> Form:
    """``combine``, for forms that may be ragged."""
    ragged = [form for form in forms if isinstance(form, Ragged)]
    if len(forms) == 1 or not ragged:
        return combine(forms)
    count, alike = forms[0].count, defaultdict[Hashable, list[Part]](list)
    for part in (part for form in ragged for part in form.parts):
        alike[_kind(part.form) or part].append(part)
    joined = [pooled(*_joined(parts), count) for parts in alike.values()]
    others = [form for form in [*forms, *joined] if not isinstance(form, Ragged)]
    parts = [part for form in joined if isinstance(form, Ragged) for part in form.parts]
    if not parts:
        return combine(others)
    return Ragged((*parts, *(Part(form, np.arange(count)) for form in others)), count)


def leaf_of(form: Form) -> Form:
    return leaf_of(form.inner) if isinstance(form, (Moved, Standardised)) else form


def _kind(form: Form) -> Hashable | None:
    """The parts of one kind join into one."""
    if isinstance(form, Moved):
        return (inner := _kind(form.inner)) and (form.move, inner)
    joins = isinstance(form, (Dense, Rows)) or (isinstance(form, Outer) and len(form.shape) == 2)
    return (type(form), form.shape) if joins else None


def _joined(parts: Sequence[Part]) -> tuple[Form, Indices]:
    """One term for each of all the parts' positions or look-ups."""
    if len(parts) == 1:
        return parts[0].form, parts[0].owners
    if isinstance(leaf_of(parts[0].form), Dense):
        grads = torch.cat([part.form.tensors()[0] for part in parts])
        return parts[0].form.map(lambda _: grads), np.concatenate([p.owners for p in parts])
    owners = [part.owners.repeat(part.form.tensors()[0].shape[1]) for part in parts]
    as_one_sample = combine([part.form.map(lambda t: t.flatten(0, 1)[None]) for part in parts])
    return as_one_sample.map(lambda tensor: tensor[0].unsqueeze(1)), np.concatenate(owners)


def _zeros(like: Form, count: int) -> Form:
    values = like.tensors()[0].new_zeros(count, 1, 1, dtype=like.dtype)
    return move(Rows(values[..., 0].long(), values, prod(like.shape)), Reshape(like.shape))

"""Per-sample gradients where samples own different numbers of rows, tokens or images."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Move, Moved, Piece, Reshape, move
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.rows import Rows
from eachgrad.forms.terms import Indices, Part, buckets, leaf_of
from eachgrad.forms.total import Total, combine
from eachgrad.kernels.indices import sent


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
        (part, *others), size = self.parts, prod(self.shape)
        held = sum(map(Tensor.numel, self.tensors()))
        if not others and (terms := part.written_out()) is not None:
            return pooled(terms, part.owners, self.count)
        return Dense(self.dense()) if self.count * size <= held else self

    def padded(self) -> Form:
        """An ordinary form, in which every sample is as large as the largest."""
        return combine([part.padded(np.arange(self.count)) for part in self.parts])

    def dense(self) -> Tensor:
        return self._by_sample(_dense, self.shape)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        if views := self._views:
            return self._total(
                inner.squared_norms(None if keep is None else how.view(keep, inner.shape))
                for how, inner in views
            )
        tuned = self.parts[0].tuned_norms() if keep is None and len(self.parts) == 1 else None
        if tuned is None:
            return self._by_sample(lambda form: form.squared_norms(keep), ())
        done, norms = tuned[0], tuned[1].new_zeros(self.count)
        norms[sent(done, self.device)] = tuned[1]
        if len(done) < len(members := self.parts[0].groups[1]):
            rest = sent(np.setdiff1d(members, done, assume_unique=True), self.device)
            norms[rest] = self.select(rest).squared_norms(None)
        return norms

    def sum_of_squares(self) -> Tensor:
        return self._total(form.sum_of_squares() for _, form in self._buckets())

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        if len(views := self._views) > 1:  # Or each expert would fill a tensor of them all.
            total = self.tensors()[0].new_zeros(self.shape, dtype=self.dtype)
            for piece, inner in views:
                assert isinstance(piece, Piece)
                place = piece._cut(total, piece.dim)
                place.copy_(inner.weighted_sum(weights).reshape(place.shape))
            return total
        for how, inner in views:
            return how.undo(inner.weighted_sum(weights)[None])[0]
        return self._total(term for part in self.parts for term in part.weighted_sums(weights))

    def dot(self, direction: Tensor) -> Tensor:
        total = direction.new_zeros(self.count)
        for part in self.parts:
            total.index_add_(0, part.index, part.form.dot(direction.to(part.form.dtype)).to(total))
        return total

    @cached_property
    def _views(self) -> list[tuple[Move, "Ragged"]]:
        """The gradients as each view of the parameter has them, if no two views overlap."""
        groups: dict[tuple[Move, tuple[int, ...]], list[Part]] = defaultdict(list)
        for part in self.parts:
            if not isinstance(form := part.form, Moved):
                return []
            groups[form.move, form.inner.shape].append(Part(form.inner, part.owners))
        pieces = [how for how, _ in groups if isinstance(how, Piece)]
        taken = [index for piece in pieces for index in piece.indices]
        apart = len({piece.dim for piece in pieces}) == 1 and len(set(taken)) == len(taken)
        if len(groups) > 1 and not (apart and len(pieces) == len(groups)):
            return []
        return [(how, Ragged(tuple(parts), self.count)) for (how, _), parts in groups.items()]

    def _total(self, terms: Iterator[Tensor]) -> Tensor:
        return reduce(Tensor.add_, terms, next(terms).to(self.dtype))

    def _by_sample(self, read: Callable[[Form], Tensor], shape: tuple[int, ...]) -> Tensor:
        results = self.tensors()[0].new_zeros(self.count, *shape, dtype=self.dtype)
        for samples, form in self._buckets():
            results.index_copy_(0, sent(samples, self.device), read(form).to(results))
        return results

    def _buckets(self) -> Iterator[tuple[Indices, Form]]:
        for samples, parts in self._plan:
            yield samples, combine([part.padded(samples) for part in parts])

    @cached_property
    def _plan(self) -> list[tuple[Indices, list[Part]]]:
        return buckets(self.parts, self.count)


def _dense(form: Form) -> Tensor:
    return form.weighted_sum(None)[None] if form.count == 1 else form.dense()


def pooled(form: Form, owners: Indices, count: int) -> Form:
    """``count`` gradients: the sums of ``form[k]`` by ``owners[k]``, without negative owners."""
    part = Part(form, owners)
    if isinstance(form, Dense) and len(owners) >= count:
        return Dense(part.sums(form.dense(), count))
    if len(owners) and owners.min() < 0:
        (kept,) = (owners >= 0).nonzero()
        part = part.taken(kept, owners[kept])
    if not len(part.owners):
        return _zeros(form, count)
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


def _kind(form: Form) -> Hashable | None:
    """The parts of one kind join into one."""
    if isinstance(form, Moved):
        return (inner := _kind(form.inner)) and (form.move, inner)
    if isinstance(form, Patches):
        return form.geometry, form.gradient, form.images.shape[1:], form.grads.shape[1:]
    joins = isinstance(form, (Dense, Rows)) or (isinstance(form, Outer) and len(form.shape) == 2)
    return (type(form), form.shape) if joins else None


def _joined(parts: Sequence[Part]) -> tuple[Form, Indices]:
    """All the parts' terms. Each position or look-up becomes one of its own."""
    if len(parts) == 1:
        return parts[0].form, parts[0].owners
    if isinstance(leaf_of(parts[0].form), (Dense, Patches)):
        columns = zip(*(part.form.tensors() for part in parts), strict=True)
        joined = map(torch.cat, columns)  # `map` takes these forms' tensors in their order.
        return parts[0].form.map(lambda _: next(joined)), np.concatenate([p.owners for p in parts])
    owners = [part.owners.repeat(part.form.tensors()[0].shape[1]) for part in parts]
    as_one_sample = combine([part.form.map(lambda t: t.flatten(0, 1)[None]) for part in parts])
    return as_one_sample.map(lambda tensor: tensor[0].unsqueeze(1)), np.concatenate(owners)


def _zeros(like: Form, count: int) -> Form:
    values = like.tensors()[0].new_zeros(count, 1, 1, dtype=like.dtype)
    return move(Rows(values[..., 0].long(), values, prod(like.shape)), Reshape(like.shape))

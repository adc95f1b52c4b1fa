"""The per-sample gradients of a tied or reused parameter: a sum of forms, with cross terms."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, chunks, flat, guarded
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Moved, Piece
from eachgrad.forms.outer import Outer
from eachgrad.forms.rows import Rows
from eachgrad.kernels import outer
from eachgrad.precision import widened

# Cross terms that cancel the squares down to this share have left too few digits to clip by.
_TRUSTED_SHARE = 2.0**-4


@dataclass(frozen=True)
class Total(Form):
    """``G[n] = Σ parts[k][n]``. Build it with ``combine``."""

    parts: tuple[Form, ...]
    apart: bool  # Whether no two parts touch the same element.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def _tied_table(self) -> tuple[Rows, Outer | Dense] | None:
        """A language model's embedding and output layer."""
        match self.parts:
            case (Rows() as rows, Outer() | Dense() as head):
                return rows, head
            case (Outer() | Dense() as head, Rows() as rows):
                return rows, head
        return None

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def map(self, change: PerSampleMap) -> Form:
        return Total(tuple(part.map(change) for part in self.parts), self.apart)

    def dense(self) -> Tensor:
        return reduce(torch.add, (part.dense() for part in self.parts))

    def scaled(self, factor: float) -> Form:
        return Total(tuple(part.scaled(factor) for part in self.parts), self.apart)

    def describe(self) -> tuple[str, str]:
        names, kernels = zip(*(part.describe() for part in self.parts), strict=True)
        kernel = " + ".join(dict.fromkeys(kernels))
        if not self.apart:
            kernel = f"{kernel} + cross term" if self._tied_table else "dense chunks"
        return " + ".join(dict.fromkeys(names)), kernel

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        tied = self._tied_table if keep is None else None
        if not self.apart and tied is None:
            return super().squared_norms(keep)
        squares = reduce(torch.add, (part.squared_norms(keep) for part in self.parts))
        if tied is None:
            return squares
        return guarded(self, squares + 2 * _cross_term(*tied), squares, _TRUSTED_SHARE)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return reduce(Tensor.add_, (part.weighted_sum(weights) for part in self.parts))

    def sum_of_squares(self) -> Tensor:
        if not self.apart:
            return super().sum_of_squares()
        return reduce(Tensor.add_, (part.sum_of_squares() for part in self.parts))

    def dot(self, direction: Tensor) -> Tensor:
        return reduce(torch.add, (part.dot(direction) for part in self.parts))

    def gram(self, keep: Tensor | None) -> Tensor:
        if not self.apart:
            return super().gram(keep)
        return reduce(torch.add, (part.gram(keep) for part in self.parts))


def _cross_term(rows: Rows, head: Outer | Dense) -> Tensor:
    """``⟨rows[n], head[n]⟩``, which needs only the looked-up rows of ``head[n]``."""
    if isinstance(head, Dense):
        looked_up = head.grads.gather(1, rows.indices[..., None].expand_as(rows.values))
        return (looked_up * widened(rows.values)).sum(2).sum(1)
    terms = []
    for samples in chunks(rows.count, head.positions * rows.indices.shape[1], rows.device):
        indices = rows.indices[samples, None].expand(-1, head.positions, -1)
        products = outer.products(head.right[samples].mT, rows.values[samples].mT)
        terms.append(flat(products.mul_(head.left[samples].gather(2, indices))).sum(1))
    return torch.cat(terms)


def combine(forms: Sequence[Form]) -> Form:
    """The simplest form for the sum of ``forms``, which have one shape."""
    if len(forms) == 1:
        return forms[0]
    alike: dict[Hashable, list[Form]] = defaultdict(list)
    dtype = reduce(torch.promote_types, (form.dtype for form in forms))
    for form in forms:
        if form.dtype != dtype:
            form = form.map(
                lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )
        for part in form.parts if isinstance(form, Total) else [form]:
            alike[_kind(part)].append(part)
    parts = tuple(group[0] if len(group) == 1 else _merge(group) for group in alike.values())
    if len(parts) == 1:
        return parts[0]
    pieces = [p.move for p in parts if isinstance(p, Moved) and isinstance(p.move, Piece)]
    apart = len(pieces) == len(parts) and all(
        a.is_apart_from(b) for a, b in combinations(pieces, 2)
    )
    return Total(parts, apart)


def _kind(form: Form) -> Hashable:
    """Forms of one kind merge into one."""
    if isinstance(form, Moved):
        return form.move, form.inner.shape
    return type(form) if isinstance(form, (Dense, Outer, Rows)) else id(form)


def _merge(group: Sequence[Any]) -> Form:
    first: Form = group[0]
    if isinstance(first, Moved):
        return Moved(combine([form.inner for form in group]), first.move)
    if isinstance(first, Dense):
        return Dense(reduce(torch.add, (form.grads for form in group[1:]), first.dense()))
    # Further uses are further positions, or further look-ups.
    if isinstance(first, Outer):
        left, right = zip(*((form.left, form.right) for form in group), strict=True)
        gradient = first.gradient if len({form.gradient for form in group}) == 1 else None
        return Outer(torch.cat(left, dim=-2), torch.cat(right, dim=-2), gradient)
    if isinstance(first, Rows):
        indices, values = zip(*((form.indices, form.values) for form in group), strict=True)
        return Rows(torch.cat(indices, dim=1), torch.cat(values, dim=1), first.rows)
    return first.scaled(len(group))  # The same object, reached by several paths.

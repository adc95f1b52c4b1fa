"""One parameter's per-sample gradients for several columns of a square root."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form, Moved, Outer
from eachgrad.forms.base import chunks


@dataclass(frozen=True)
class Stack:
    """What the columns share, such as a layer's inputs, is held once, with a stride of zero."""

    first: Form
    _stacked: Form | None = None  # Its tensors are [columns, N, ...], so only `map` applies to it.

    @classmethod
    def of(cls, stacked: Form) -> "Stack":
        return cls(stacked.map(lambda tensor: tensor[0]), stacked)

    def __len__(self) -> int:
        return 1 if self._stacked is None else len(self._stacked.tensors()[0])

    def select(self, samples: slice | Tensor) -> "Stack":
        if self._stacked is None:
            return Stack(self.first.select(samples))

        def chosen(tensor: Tensor) -> Tensor:
            some = (tensor[:1] if _is_shared(tensor) else tensor)[:, samples]
            return some.expand(len(tensor), *some.shape[1:])

        return Stack.of(self._stacked.map(chosen))

    def folded(self) -> Iterator[Form]:
        """A few columns at a time, as forms that have one column's samples after another's."""
        return map(self._folded, chunks(len(self), sum(map(Tensor.numel, self.first.tensors()))))

    def folded_gradients(self) -> Form:
        """All columns folded so, for a reader of the gradients alone: the rest is not copied."""
        if self._stacked is None:
            return self.first
        count = len(self) * self.first.count
        return self._stacked.map(
            lambda t: t[0, :1].expand(count, *t.shape[2:]) if _is_shared(t) else t.flatten(0, 1)
        )

    def pooled(self) -> Form | None:
        """One form whose squares are the sums of the columns' squares, if there is one."""
        if self._stacked is None:
            return self.first
        inner = self.first
        while isinstance(inner, Moved):
            inner = inner.inner
        is_product = isinstance(inner, Outer) and inner.positions == 1
        varying = sum(not _is_shared(tensor) for tensor in self._stacked.tensors())
        if varying != 1 or not (is_product or isinstance(inner, Dense)):
            return None
        return self._stacked.map(lambda t: t[0] if _is_shared(t) else _lengths(t))

    def dense_chunks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Columns, samples, and their gradients as [columns, samples, *shape]."""
        count, shape = self.first.count, self.first.shape
        values = count * prod(shape) + sum(map(Tensor.numel, self.first.tensors()))
        for columns in chunks(len(self), values):
            form = self._folded(columns)
            if form.count > count:
                yield columns, slice(None), form.dense().unflatten(0, (-1, count))
            else:
                yield from ((columns, run, grads[None]) for run, grads in form.dense_chunks())

    def _folded(self, columns: slice) -> Form:
        if self._stacked is None:
            return self.first
        return self._stacked.map(lambda tensor: tensor[columns].flatten(0, 1))


def _is_shared(tensor: Tensor) -> bool:
    return tensor.stride(0) == 0


def _lengths(columns: Tensor) -> Tensor:
    """The norm over dimension 0, scaled so that no square overflows or underflows."""
    within = tuple(dim for dim in range(columns.dim()) if dim != 1)
    largest = torch.maximum(columns.amax(within, keepdim=True), -columns.amin(within, keepdim=True))
    largest = torch.where((largest > 0) & largest.isfinite(), largest, 1)
    return (columns / largest).square_().sum(0).sqrt_().mul_(largest[0])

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

    def select(self, samples: Tensor) -> "Stack":
        if self._stacked is None:
            return Stack(self.first.select(samples))

        def chosen(tensor: Tensor) -> Tensor:
            some = (tensor[:1] if _is_shared(tensor) else tensor)[:, samples]
            return some.expand(len(tensor), *some.shape[1:])

        return Stack.of(self._stacked.map(chosen))

    def folded(self) -> Iterator[Form]:
        """A few columns at a time, as forms that have one column's samples after another's."""
        values = sum(map(Tensor.numel, self.first.tensors()))
        return map(self._folded, chunks(len(self), values, self.first.device))

    def folded_gradients(self) -> Form:
        """All columns folded so, for a reader of the gradients alone: the rest is not copied."""
        if self._stacked is None:
            return self.first
        count = len(self) * self.first.count
        return self._stacked.map(
            lambda t: t[0, :1].expand(count, *t.shape[2:]) if _is_shared(t) else t.flatten(0, 1)
        )

    def squares(self) -> Form | None:
        """The squared gradients, summed over the columns, if they too make a form."""
        inner = self._stacked
        while isinstance(inner, Moved):
            inner = inner.inner
        if self._stacked is None or not isinstance(inner, (Dense, Outer)):
            return None
        if isinstance(inner, Dense):
            return self._stacked.map(lambda grads: grads.square().sum(0))
        shared = list(filter(_is_shared, inner.tensors()))
        if inner.positions > 1 or len(shared) != 1:
            return None
        # Balanced, so that neither factor's square overflows or underflows alone.
        largest = shared[0][0].abs().amax(-1, keepdim=True)
        scale = torch.where(largest > 0, largest, 1)
        return self._stacked.map(
            lambda t: (t[0] / scale).square_() if _is_shared(t) else (t * scale).square_().sum(0)
        )

    def dense_chunks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Columns, samples, and their gradients as [columns, samples, *shape]."""
        count, shape = self.first.count, self.first.shape
        values = count * prod(shape) + sum(map(Tensor.numel, self.first.tensors()))
        for columns in chunks(len(self), values, self.first.device):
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

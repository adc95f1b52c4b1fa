"""Forms seen through a view: the layer used a reshaped, transposed or sliced parameter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.forms.outer import Outer


@dataclass(frozen=True)
class Move(ABC):
    """A view that reads no element twice, of a tensor of shape ``shape``."""

    shape: tuple[int, ...]

    @abstractmethod
    def view(self, tensor: Tensor, view_shape: tuple[int, ...]) -> Tensor:
        """What the forward pass did."""

    @abstractmethod
    def undo(self, grads: Tensor) -> Tensor:
        """Put [samples, *view shape] gradients in their places in [samples, *shape]."""


@dataclass(frozen=True)
class Reshape(Move):
    def view(self, tensor: Tensor, view_shape: tuple[int, ...]) -> Tensor:
        return tensor.reshape(view_shape)

    def undo(self, grads: Tensor) -> Tensor:
        return grads.reshape((len(grads), *self.shape))


@dataclass(frozen=True)
class Reorder(Move):
    dims: tuple[int, ...]  # As `permute` takes them.

    def view(self, tensor: Tensor, view_shape: tuple[int, ...]) -> Tensor:
        return tensor.permute(self.dims)

    def undo(self, grads: Tensor) -> Tensor:
        return grads.permute(0, *(1 + self.dims.index(dim) for dim in range(len(self.dims))))


@dataclass(frozen=True)
class Piece(Move):
    dim: int
    indices: range

    def view(self, tensor: Tensor, view_shape: tuple[int, ...]) -> Tensor:
        return self._cut(tensor, self.dim).reshape(view_shape)

    def undo(self, grads: Tensor) -> Tensor:
        whole = grads.new_zeros(len(grads), *self.shape)
        piece = self._cut(whole, self.dim + 1)
        piece.copy_(grads.reshape(piece.shape))
        return whole

    def is_apart_from(self, other: "Piece") -> bool:
        return self.dim == other.dim and set(self.indices).isdisjoint(other.indices)

    def _cut(self, tensor: Tensor, dim: int) -> Tensor:
        indices = slice(self.indices.start, self.indices.stop, self.indices.step)
        return tensor[(*[slice(None)] * dim, indices)]


@dataclass(frozen=True)
class Moved(Form):
    """``G[n] = move.undo(inner[n])``. Norms and inner products are the inner form's."""

    inner: Form
    move: Move

    @property
    def shape(self) -> tuple[int, ...]:
        return self.move.shape

    def _view(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.move.view(tensor, self.inner.shape)

    def _undo(self, grad: Tensor) -> Tensor:
        return self.move.undo(grad[None])[0]

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def map(self, change: PerSampleMap) -> Form:
        return Moved(self.inner.map(change), self.move)

    def dense(self) -> Tensor:
        return self.move.undo(self.inner.dense())

    def scaled(self, factor: float) -> Form:
        return Moved(self.inner.scaled(factor), self.move)

    def describe(self) -> tuple[str, str]:
        return self.inner.describe()

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        return self.inner.squared_norms(self._view(keep))

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return self._undo(self.inner.weighted_sum(weights))

    def sum_of_squares(self) -> Tensor:
        return self._undo(self.inner.sum_of_squares())

    def variance(self) -> Tensor:
        return self._undo(self.inner.variance())

    def dot(self, direction: Tensor) -> Tensor:
        return self.inner.dot(self.move.view(direction, self.inner.shape))

    def gram(self, keep: Tensor | None) -> Tensor:
        return self.inner.gram(self._view(keep))


def move(form: Form, how: Move) -> Form:
    """The simplest form for ``Moved(form, how)``."""
    if isinstance(form, Dense) and not isinstance(how, Piece):
        return Dense(how.undo(form.grads))
    if isinstance(how, Reshape):
        if isinstance(form, Moved) and isinstance(form.move, Reshape):
            form = form.inner
        if how.shape == form.shape:
            return form
    if isinstance(how, Reorder):
        unmoved = tuple(range(len(how.dims)))
        if how.dims == unmoved:
            return form
        if isinstance(form, Outer) and how.dims == (*unmoved[:-2], *unmoved[:-3:-1]):
            return Outer(
                form.right, form.left, None if form.gradient is None else 1 - form.gradient
            )
    return Moved(form, how)

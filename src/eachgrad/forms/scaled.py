"""Gradients whose float16 factors were kept in range, with each sample's true size beside them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.ragged import Ragged
from eachgrad.forms.rows import Rows
from eachgrad.forms.terms import Part, leaf_of
from eachgrad.kernels.stock.products import per_sample_view


@dataclass(frozen=True)
class Scaled(Form):
    """``G[n] = units[n] × inner[n]``."""

    inner: Form
    units: Tensor  # [samples]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.inner.dtype

    def tensors(self) -> list[Tensor]:
        return [*self.inner.tensors(), self.units]

    def through(self, change: Callable[[Form], Form]) -> "Scaled":
        """Apply a linear map of forms."""
        return replace(self, inner=change(self.inner))

    def map(self, change: PerSampleMap) -> Form:
        return Scaled(self.inner.map(change), change(self.units))

    def widened(self) -> Form:
        """An ordinary form, whose wide factors have taken the units in."""
        return _absorbed(self.inner, self.units)

    def dense(self) -> Tensor:
        grads = self.inner.dense()
        return grads * per_sample_view(self.units, grads)

    def scaled(self, factor: float) -> Form:
        return replace(self, units=self.units * factor)

    def describe(self) -> tuple[str, str]:
        return self.inner.describe()

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        return self.inner.squared_norms(keep).mul_(self.units).mul_(self.units)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        units = self.units.to(self.dtype)
        return self.inner.weighted_sum(units if weights is None else weights * units)

    def sum_of_squares(self) -> Tensor:
        return self.widened().sum_of_squares()

    def variance(self) -> Tensor:
        return self.widened().variance()

    def dot(self, direction: Tensor) -> Tensor:
        return self.inner.dot(direction).mul_(self.units)

    def gram(self, keep: Tensor | None) -> Tensor:
        return self.inner.gram(keep).mul_(self.units).mul_(self.units[:, None])


def in_units(form: Form, units: Tensor) -> Form:
    """The simplest form for ``Scaled(form, units)``."""
    units = units.to(form.tensors()[0].device)
    is_narrow = any(tensor.dtype == torch.float16 for tensor in form.tensors())
    if is_narrow and not isinstance(form, (Dense, Ragged)):
        return Scaled(form, units)
    return _absorbed(form, units)


def _absorbed(form: Form, units: Tensor) -> Form:
    if isinstance(form, Ragged):
        parts = (Part(_absorbed(p.form, units[p.index]), p.owners) for p in form.parts)
        return replace(form, parts=tuple(parts))
    leaf = leaf_of(form)
    if not isinstance(leaf, (Dense, Outer, Patches, Rows)):
        grads = form.dense()
        return Dense(grads * per_sample_view(units, grads))
    # Kronecker factors tell the gradient from the input, so it is the gradient that is scaled.
    side = leaf.gradient or 0 if isinstance(leaf, (Outer, Patches)) else 0
    waiting = [leaf.tensors()[side]]
    return form.map(
        lambda t: waiting.pop() * per_sample_view(units, t) if waiting and t is waiting[0] else t
    ).widened()

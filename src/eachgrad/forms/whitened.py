"""Per-sample gradients times a symmetric matrix, along the inputs of their layer.

The matrix is block-diagonal, and held as [blocks, size, size]. Where the blocks span more than the
axis, the end of the last one is not used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.forms import moments
from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Moved, Piece, Reorder, Reshape, move
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.ragged import Ragged
from eachgrad.forms.rows import Rows
from eachgrad.forms.scaled import Scaled
from eachgrad.forms.standardised import Standardised
from eachgrad.forms.terms import Part
from eachgrad.forms.total import Total
from eachgrad.precision import wide_dtype


class Axis(NamedTuple):
    """The middle dimension of a tensor that is reshaped to [-1, width, after]."""

    width: int
    after: int

    @classmethod
    def of(cls, shape: tuple[int, ...], start: int, stop: int) -> "Axis":
        """These dimensions of a shape, taken as one."""
        return cls(prod(shape[start:stop]), prod(shape[stop:]))

    def in_blocks(self, values: Tensor, blocks: int) -> Tensor:
        """[blocks, lines, size], with one line for each place off the axis."""
        lines = values.reshape(-1, self.width, self.after).mT.reshape(-1, self.width)
        spare = -self.width % blocks
        lines = F.pad(lines, (0, spare)) if spare else lines
        return lines.reshape(len(lines), blocks, (self.width + spare) // blocks).movedim(1, 0)

    def multiplied(self, values: Tensor, matrix: Tensor) -> Tensor:
        """bfloat16 stays so. float16 could overflow, and is widened."""
        dtype = values.dtype if values.dtype == torch.bfloat16 else wide_dtype(values.dtype)
        values, matrix = values.to(dtype), matrix.to(values.device, dtype)
        if not values.numel():
            return values
        products = (self.in_blocks(values, len(matrix)) @ matrix).movedim(0, 1).flatten(1)
        lines = products[:, : self.width].reshape(-1, self.after, self.width)
        return lines.mT.reshape(values.shape)


@dataclass(frozen=True)
class Whitened(Form):
    """``G[n] = axis.multiplied(inner[n], matrix)``, where no factor can take the matrix in."""

    inner: Form
    axis: Axis
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def count(self) -> int:
        return self.inner.count

    @property
    def dtype(self) -> torch.dtype:
        return self.inner.dtype

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def map(self, change: PerSampleMap) -> Form:
        return replace(self, inner=self.inner.map(change))

    def select(self, samples: slice | Tensor) -> Form:
        return replace(self, inner=self.inner.select(samples))

    def dense(self) -> Tensor:
        return self.axis.multiplied(self.inner.dense(), self.matrix)

    def scaled(self, factor: float) -> Form:
        return replace(self, inner=self.inner.scaled(factor))

    def describe(self) -> tuple[str, str]:
        return f"whitened {self.inner.describe()[0]}", "dense chunks"

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return self.axis.multiplied(self.inner.weighted_sum(weights), self.matrix)


def whitened(form: Form, axis: Axis, matrix: Tensor) -> Form:
    """The simplest form for ``Whitened(form, axis, matrix)``."""
    return _in_a_factor(form, axis, matrix) or Whitened(form, axis, matrix)


def _in_a_factor(form: Form, axis: Axis, matrix: Tensor) -> Form | None:
    if isinstance(form, Total):
        terms = [term for part in form.parts if (term := _in_a_factor(part, axis, matrix))]
        return replace(form, parts=tuple(terms)) if len(terms) == len(form.parts) else None
    if isinstance(form, Ragged):
        pairs = ((_in_a_factor(part.form, axis, matrix), part.owners) for part in form.parts)
        parts = tuple(Part(term, owners) for term, owners in pairs if term)
        return replace(form, parts=parts) if len(parts) == len(form.parts) else None
    if isinstance(form, (Moved, Scaled)):
        inside = _through(form, axis) if isinstance(form, Moved) else axis
        inner = inside and _in_a_factor(form.inner, inside, matrix)
        return replace(form, inner=inner) if inner else None
    if isinstance(form, Dense):
        return Dense(axis.multiplied(form.grads, matrix))
    for field, (own, in_factor) in _factors(form).items():
        if own == axis:
            changed = {field: in_factor.multiplied(getattr(form, field), matrix)}
            return replace(form, **changed)  # type: ignore[type-var]
    if isinstance(form, Patches) and _is_patch(form, axis) and len(matrix) == 1:
        return _in_the_patches(form, matrix[0])
    return None


def _in_the_patches(form: Patches, matrix: Tensor) -> Form | None:
    """With fewer positions than filters, the patches are less work than the gradients."""
    geometry, (count, images, filters, *size) = form.geometry, form.grads.shape
    if not 0 < images * prod(size) < filters // geometry.groups:
        return None
    # The matrix's rows are the filters of a convolution that gives the whitened patches.
    rows = matrix.to(form.device, form.dtype).repeat(geometry.groups, 1).view(-1, *form.shape[1:])
    settings = geometry.stride, geometry.padding, geometry.dilation, False, [0] * len(size)
    x = form.images.flatten(0, 1).to(form.dtype)
    patches = torch.convolution(x, rows, None, *settings, geometry.groups)
    for dim, length in enumerate(size, 2):  # The images may be larger than the positions need.
        patches = patches.narrow(dim, 0, length)

    def by_position(values: Tensor) -> Tensor:
        grouped = values.reshape(count, images, geometry.groups, -1, prod(size))
        return grouped.permute(0, 2, 1, 4, 3).flatten(2, 3).squeeze(1)

    return move(Outer(by_position(form.grads), by_position(patches), 0), Reshape(form.shape))


def _factors(form: Form) -> dict[str, tuple[Axis, Axis]]:
    """For each field that alone spans an axis of the gradients: that axis, and the field's own."""
    if isinstance(form, Outer):
        rows, columns = form.shape[-2:]
        return {
            "left": (Axis(rows, columns), Axis(rows, 1)),
            "right": (Axis(columns, 1), Axis(columns, 1)),
        }
    if isinstance(form, Patches):
        rows, channels = form.shape[0] // form.geometry.groups, form.shape[1]
        return {
            "grads": (Axis(rows, prod(form.shape[1:])), Axis(rows, prod(form.grads.shape[3:]))),
            "images": (Axis.of(form.shape, 1, 2), Axis(channels, prod(form.images.shape[3:]))),
        }
    return {"values": (Axis.of(form.shape, 1, 2),) * 2} if isinstance(form, Rows) else {}


def _through(form: Moved, axis: Axis) -> Axis | None:
    """The same axis in the inner form, unless the view cuts it or takes it apart."""
    how, shape = form.move, form.shape
    if not isinstance(how, (Reorder, Piece)):
        return axis
    for dim in (dim for dim in range(len(shape)) if Axis.of(shape, dim, dim + 1) == axis):
        if isinstance(how, Reorder):
            return Axis.of(form.inner.shape, how.dims.index(dim), how.dims.index(dim) + 1)
        if dim != how.dim:
            cut = (*shape[: how.dim], len(how.indices), *shape[how.dim + 1 :])
            return Axis.of(cut, dim, dim + 1)
    return None


def input_axis(form: Form, largest_block: int) -> Axis | None:
    """The axis that a layer's inputs lie along, if the gradients are those of a layer's weight.

    For a convolution it is the whole patch if that fits in a block, and otherwise the channels.
    """
    shape, rank = form.shape, len(form.shape)
    spans = {Axis.of(shape, i, j) for i in range(rank) for j in range(i + 1, rank + 1)}
    spans |= {axis for axis, _ in _factors(form).values()}  # Such as one group's rows.
    for axis in sorted(spans, reverse=True):
        for use, inside in _uses(form, axis):
            is_patch = _is_patch(use, inside) and axis.width <= largest_block
            if prod(shape) and (is_patch or _input_field(use, inside)):
                return axis
    return None


def input_moments(form: Form, axis: Axis, largest_block: int) -> Tensor | None:
    """``Σ x xᵀ`` over every use, sample, position and group, as [blocks, size, size]."""
    blocks, terms = -(-axis.width // largest_block), []
    for use, inside in _uses(form, axis):
        if field := _input_field(use, inside):
            lines = _factors(use)[field][1].in_blocks(getattr(use, field), blocks)
            terms.append(moments.of_rows(lines[None]))
        elif isinstance(use, Patches) and _is_patch(use, inside) and blocks == 1:
            given = use.images.flatten(0, 1), use.grads.shape[3:], use.geometry
            terms.append(moments.of_patches(*given).sum(0, keepdim=True))
    return torch.stack(terms).sum(0) if terms else None


def _uses(form: Form, axis: Axis) -> Iterator[tuple[Form, Axis]]:
    if isinstance(form, Total):
        for part in form.parts:
            yield from _uses(part, axis)
    elif isinstance(form, (Moved, Standardised)):
        if inside := _through(form, axis) if isinstance(form, Moved) else axis:
            yield from _uses(form.inner, inside)
    else:
        yield form, axis


def _input_field(use: Form, axis: Axis) -> str | None:
    if not isinstance(use, (Outer, Patches)) or use.gradient is None:
        return None
    field = (("right", "left") if isinstance(use, Outer) else ("grads", "images"))[use.gradient]
    return field if _factors(use)[field][0] == axis else None


def _is_patch(use: Form, axis: Axis) -> bool:
    is_forward = isinstance(use, Patches) and use.gradient == 1
    return is_forward and axis == Axis.of(use.shape, 1, len(use.shape))

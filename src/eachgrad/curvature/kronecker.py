"""Adding up each parameter's block, one pass of the square root's columns after another."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.curvature.blocks import Block, Views
from eachgrad.curvature.jacobian import Pieces
from eachgrad.curvature.memory import check_room
from eachgrad.forms import Form, Moved, Outer, Patches, Piece, Total, moments
from eachgrad.forms.base import flat
from eachgrad.precision import wide_dtype

Use: TypeAlias = Outer | Patches

FULL_UP_TO = 2048  # The most values of a parameter that gets its whole block by default.


@dataclass(frozen=True)
class Approximation:
    """Which sides are pooled over a sample's positions before their outer products are taken."""

    pools_inputs: bool
    pools_gradients: bool


APPROXIMATIONS = {"expand": Approximation(False, False), "reduce": Approximation(True, True)}


@dataclass(frozen=True)
class FactoredLayer:
    """The uses of a weight whose gradient is a sum of outer products of inputs and gradients."""

    uses: Sequence[Use]
    views: Views
    gradient: int  # The side of the output's gradients: 0 for the rows, 1 for the columns.

    @classmethod
    def of(cls, form: Form) -> "FactoredLayer | None":
        views = []
        while isinstance(form, Moved) and not isinstance(form.move, Piece):
            views.append((form.move, form.inner.shape))
            form = form.inner
        parts = form.parts if isinstance(form, Total) else (form,)
        uses = [part for part in parts if isinstance(part, (Outer, Patches))]
        kinds = {(_gradient_side(use), matrix_shape(use)) for use in uses}
        if len(uses) < len(parts) or len(kinds) > 1 or (side := kinds.pop()[0]) is None:
            return None
        return cls(uses, views, side)

    def second_moment(self, side: int, pooled: bool) -> Tensor:
        """``Σ x xᵀ`` over all positions, or over each sample's sum: [groups, size, size]."""
        if pooled:
            return moments.of_rows(self.position_sums(side)[:, :, None])
        return reduce(Tensor.add_, (_second_moment(use, side) for use in self.uses))

    def position_sums(self, side: int) -> Tensor:
        """[N, groups, size]"""
        return reduce(torch.add, (_position_sums(use, side) for use in self.uses))

    def positions(self, ragged: bool) -> Tensor:
        """How many each sample has, [N]. In a ``ragged`` batch, all-zero inputs are padding."""
        return reduce(torch.add, (_positions(use, 1 - self.gradient, ragged) for use in self.uses))


def _gradient_side(use: Use) -> int | None:
    # A convolution's rows come from its second tensor.
    return use.gradient if isinstance(use, Outer) else 1 - use.gradient


def matrix_shape(use: Use) -> tuple[int, int, int]:
    """The weight's groups, and the rows and columns of each."""
    if isinstance(use, Outer):
        return prod(use.shape[:-2]), use.shape[-2], use.shape[-1]
    groups = use.geometry.groups
    return groups, use.shape[0] // groups, use.geometry.patch_size


def _rows(use: Use, side: int) -> Tensor:
    """[images, groups, positions, size], for any side but a convolution's patches."""
    groups, *sizes = matrix_shape(use)
    if isinstance(use, Outer):
        return use.tensors()[side].reshape(use.count, groups, use.positions, sizes[side])
    return use.grads.reshape(prod(use.grads.shape[:2]), groups, sizes[0], -1).mT


def _second_moment(use: Use, side: int) -> Tensor:
    if isinstance(use, Patches) and side:
        return moments.of_patches(use.images.flatten(0, 1), use.grads.shape[3:], use.geometry)
    return moments.of_rows(_rows(use, side))


def _position_sums(use: Use, side: int) -> Tensor:
    if isinstance(use, Patches) and side:
        sums = moments.patch_sums(use.images.flatten(0, 1), use.grads.shape[3:], use.geometry)
    else:
        sums = _rows(use, side).sum(2)
    return sums.reshape(use.count, -1, *sums.shape[1:]).sum(1)


def _positions(use: Use, side: int, ragged: bool) -> Tensor:
    if isinstance(use, Outer):
        inputs, each = _rows(use, side).transpose(1, 2), 1
    else:
        inputs, each = use.tensors()[1 - side], prod(use.grads.shape[3:])
    if ragged:
        return inputs.flatten(2).any(2).sum(1) * each
    return torch.full((use.count,), inputs.shape[1] * each, device=inputs.device)


class BlockSums:
    """``full`` names the parameters that get a whole block if they get no factors."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        approximation: Approximation,
        full: Collection[str],
        ragged: bool = False,
    ) -> None:
        self._parameters, self._approximation = parameters, approximation
        self._full, self._ragged = set(full), ragged
        self._blocks: dict[str, Block] = {}
        self._bytes = 0

    def add(self, pieces: Pieces) -> None:
        layers = []
        for name, _, stack in pieces:
            if (layer := self._layer(stack.first)) is not None:
                every = self._layer(stack.folded_gradients()) if len(stack) > 1 else None
                layers.append((name, layer, every or layer))
                if name not in self._blocks:
                    groups, rows, columns = matrix_shape(layer.uses[0])
                    self._reserve(name, groups * (rows**2 + columns**2))
                continue
            if name not in self._blocks:
                self._blocks[name] = self._zeros(name, name in self._full)
            total = self._blocks[name].factors[0]
            if name not in self._full:
                for form in stack.folded():
                    total += form.sum_of_squares().flatten()
                continue
            for _, _, grads in stack.dense_chunks():
                rows_of_samples = flat(grads.flatten(0, 1)).to(total)
                total.addmm_(rows_of_samples.T, rows_of_samples)
        for name, layer, every in layers:  # Last, once it is known that all their factors fit.
            self._add_layer(name, layer, every)

    def blocks(self) -> dict[str, Block]:
        found = self._blocks
        return {n: found[n] if n in found else self._zeros(n, False) for n in self._parameters}

    def _layer(self, form: Form) -> FactoredLayer | None:
        return FactoredLayer.of(form)

    def _input_factor(self, layer: FactoredLayer) -> tuple[Tensor, float]:
        """The mean outer product of the inputs, and over how many it is."""
        side, positions = 1 - layer.gradient, layer.positions(self._ragged)
        if self._approximation.pools_inputs:
            means = layer.position_sums(side) / positions.clamp(min=1)[:, None, None]
            total, count = moments.of_rows(means[:, :, None]), int(positions.count_nonzero())
        else:
            total, count = layer.second_moment(side, pooled=False), int(positions.sum())
        return total.div_(max(count, 1)), max(count, 1)

    def _add_layer(self, name: str, layer: FactoredLayer, every: FactoredLayer) -> None:
        """``layer`` is that of one column, and ``every`` has the gradients of them all."""
        parameter, side = self._parameters[name], layer.gradient

        def finished(factor: Tensor) -> Tensor:
            return factor.squeeze(0).to(wide_dtype(parameter.dtype))

        gradients = finished(every.second_moment(side, self._approximation.pools_gradients))
        if name in self._blocks:
            self._blocks[name].factors[side].add_(gradients)
            return
        inputs, count = self._input_factor(layer)  # The same in every column.
        factors = (finished(inputs), gradients) if side else (gradients, finished(inputs))
        block = Block("kronecker", factors, parameter.shape, layer.views, (1 - side, count))
        self._blocks[name] = block

    def _zeros(self, name: str, full: bool) -> Block:
        parameter = self._parameters[name]
        shape = (parameter.numel(),) * (2 if full else 1)
        self._reserve(name, prod(shape))
        zeros = torch.zeros(shape, dtype=wide_dtype(parameter.dtype), device=parameter.device)
        return Block("full" if full else "diagonal", (zeros,), parameter.shape)

    def _reserve(self, name: str, values: int) -> None:
        parameter = self._parameters[name]
        self._bytes += values * wide_dtype(parameter.dtype).itemsize
        what = f"The blocks up to that of '{name}', of shape {list(parameter.shape)},"
        remedy = "Pass a mapping without the widest layers, and take the diagonal for those."
        check_room(self._bytes, parameter.device, what, remedy)

"""Sums of outer products: the per-sample gradients of a matrix product's weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, flat
from eachgrad.forms.dense import Dense
from eachgrad.kernels import outer
from eachgrad.kernels.routes import Route
from eachgrad.precision import wide_dtype, widened


@dataclass(frozen=True)
class Outer(Form):
    """``G[n] = left[n]ᵀ right[n]``, of shape [*groups, rows, columns]."""

    left: Tensor  # [samples, *groups, positions, rows]
    right: Tensor  # [samples, *groups, positions, columns]
    gradient: int | None = None  # Which of the two is the output's gradient, for Kronecker factors.

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[1:-2], self.left.shape[-1], self.right.shape[-1])

    @property
    def positions(self) -> int:
        return self.left.shape[-2]

    @property
    def _is_rank_one(self) -> bool:
        return self.positions == 1 and self.left.dim() == 3

    @property
    def dtype(self) -> torch.dtype:
        return wide_dtype(torch.promote_types(self.left.dtype, self.right.dtype))

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right]

    def map(self, change: PerSampleMap) -> Form:
        return Outer(change(self.left), change(self.right), self.gradient)

    def dense(self) -> Tensor:
        return outer.products(self.left, self.right)

    def compacted(self) -> Form:
        if outer.route(self.left, self.right) is not Route.WRITTEN:
            return self
        if self.gradient == 1:  # In a linear layer's own order, so that the sum needs no copy.
            return Dense(outer.written_out(self.right, self.left).mT)
        return Dense(outer.written_out(self.left, self.right))

    def scaled(self, factor: float) -> Form:
        if self.left.shape[-1] <= self.right.shape[-1]:
            return replace(self, left=widened(self.left) * factor)
        return replace(self, right=widened(self.right) * factor)

    def describe(self) -> tuple[str, str]:
        return "outer products", outer.describe(self.left, self.right)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        if keep is not None and self._is_rank_one:
            left, right = self._squares()
            return (left @ keep.to(left.dtype)).mul_(right).sum(1)
        return outer.squared_norms(self.left, self.right, keep)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return outer.weighted_sum(self.left, self.right, weights)

    def sum_of_squares(self) -> Tensor:
        if not self._is_rank_one:
            return super().sum_of_squares()
        left, right = self._squares()
        return left.T @ right

    def dot(self, direction: Tensor) -> Tensor:
        if self.left.dim() > 3:
            return super().dot(direction)
        return flat((self.left.to(self.dtype) @ direction).mul_(self.right)).sum(1)

    def gram(self, keep: Tensor | None) -> Tensor:
        if keep is not None or not self._is_rank_one:
            return super().gram(keep)
        left, right = (side[:, 0].to(self.dtype) for side in self.tensors())
        return (left @ left.T).mul_(right @ right.T)

    def _squares(self) -> tuple[Tensor, Tensor]:
        """The squared factors, balanced first so that neither overflows or underflows alone."""
        left, right = (side[:, 0].to(self.dtype) for side in self.tensors())
        largest = [side.abs().amax(1, keepdim=True) for side in (left, right)]
        balance = largest[1].sqrt() / largest[0].sqrt()
        balance = torch.where((largest[0] > 0) & (largest[1] > 0), balance, 1)
        return (left * balance).square_(), (right / balance).square_()

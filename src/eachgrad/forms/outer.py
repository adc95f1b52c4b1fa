"""Sums of outer products: the per-sample gradients of a matrix product's weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, chunks, flat, per_sample_view
from eachgrad.forms.dense import Dense
from eachgrad.kernels import gram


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
    def _gram_is_cheaper(self) -> bool:
        rows, columns = self.shape[-2:]
        return self.positions == 1 or self.positions * (rows + columns) < rows * columns

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right]

    def map(self, change: PerSampleMap) -> Form:
        return Outer(change(self.left), change(self.right), self.gradient)

    def dense(self) -> Tensor:
        return self.left.mT @ self.right

    def compacted(self) -> Form:
        return self if self._gram_is_cheaper else Dense(self.dense())

    def scaled(self, factor: float) -> Form:
        return self._with_smaller_side(lambda side: side * factor)

    def describe(self) -> tuple[str, str]:
        kernel = "Gram matrices" if self._gram_is_cheaper else "batched product"
        return "outer products", "product of norms" if self.positions == 1 else kernel

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        if keep is None and self._is_rank_one:
            return gram.squared_norms(self.left, self.right)
        if keep is None and self._gram_is_cheaper:
            values_each = self.left[0].numel() // self.left.shape[-1] * self.positions
            parts = [
                gram.squared_norms(*(side[samples].flatten(0, -3) for side in self.tensors()))
                for samples in chunks(self.count, values_each)
            ]
            return torch.cat(parts).view(self.count, -1).sum(1)
        if keep is not None and self._is_rank_one:
            left, right = self._squares()
            return (left @ keep.to(left.dtype)).mul_(right).sum(1)
        return super().squared_norms(keep)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        form = self
        if weights is not None:
            form = self._with_smaller_side(lambda side: side * per_sample_view(weights, side))
        left, right = (side.movedim(0, -3).flatten(-3, -2) for side in form.tensors())
        return left.mT @ right

    def sum_of_squares(self) -> Tensor:
        if not self._is_rank_one:
            return super().sum_of_squares()
        left, right = self._squares()
        return left.T @ right

    def dot(self, direction: Tensor) -> Tensor:
        if self.left.dim() > 3:
            return super().dot(direction)
        return flat((self.left @ direction).mul_(self.right)).sum(1)

    def gram(self, keep: Tensor | None) -> Tensor:
        if keep is not None or not self._is_rank_one:
            return super().gram(keep)
        left, right = self.left[:, 0], self.right[:, 0]
        return (left @ left.T).mul_(right @ right.T)

    def _squares(self) -> tuple[Tensor, Tensor]:
        """The squared factors, balanced first so that neither overflows or underflows alone."""
        left, right = self.left[:, 0], self.right[:, 0]
        largest = [side.abs().amax(1, keepdim=True) for side in (left, right)]
        balance = largest[1].sqrt() / largest[0].sqrt()
        balance = torch.where((largest[0] > 0) & (largest[1] > 0), balance, 1)
        return (left * balance).square_(), (right / balance).square_()

    def _with_smaller_side(self, change: PerSampleMap) -> "Outer":
        if self.left.shape[-1] <= self.right.shape[-1]:
            return Outer(change(self.left), self.right, self.gradient)
        return Outer(self.left, change(self.right), self.gradient)

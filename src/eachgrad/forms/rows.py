"""The per-sample gradients of a table from which each sample looks up a few rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, flat
from eachgrad.kernels import dense
from eachgrad.kernels.masking import masked
from eachgrad.precision import widened


@dataclass(frozen=True)
class Rows(Form):
    """``G[n]`` is zero but for ``values[n, t]``, added to row ``indices[n, t]`` for each ``t``."""

    indices: Tensor  # [samples, look-ups], int64
    values: Tensor  # [samples, look-ups, columns]
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.values.shape[2]

    def tensors(self) -> list[Tensor]:
        return [self.values, self.indices]

    def map(self, change: PerSampleMap) -> Form:
        return Rows(change(self.indices), change(self.values), self.rows)

    def dense(self) -> Tensor:
        return _add_rows(self.values, self.indices, self.rows)

    def scaled(self, factor: float) -> Form:
        return replace(self, values=widened(self.values) * factor)

    def describe(self) -> tuple[str, str]:
        return "row look-ups", "merged rows"

    def merged(self) -> "Rows":
        """The same gradients, with each row's values added up at its first look-up."""
        first = self._first_look_ups()
        return replace(self, values=_add_rows(self.values, first, first.shape[1]))

    def _first_look_ups(self) -> Tensor:
        indices = self.indices.contiguous()
        ordered, order = indices.sort(dim=1, stable=True)
        return order.gather(1, torch.searchsorted(ordered, indices))

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        values = masked(self.merged().values, None if keep is None else keep[self.indices])
        return dense.squared_norms([values], [None])[0]

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        values = widened(self.values) if weights is None else dense.weighted(self.values, weights)
        table = values.new_zeros(self.shape)
        return table.index_add_(0, self.indices.flatten(), values.flatten(0, 1))

    def sum_of_squares(self) -> Tensor:
        return replace(self, values=self.merged().values.square_()).weighted_sum(None)

    def variance(self) -> Tensor:
        """A sample that does not look a row up differs from the mean by the mean."""
        mean, first = self.weighted_sum(None).div_(self.count), self._first_look_ups()
        is_first = (first == torch.arange(first.shape[1], device=first.device))[..., None]
        centred = torch.where(is_first, self.merged().values - mean[self.indices], 0)
        absent = self.count - Rows(self.indices, is_first.to(mean.dtype), self.rows).weighted_sum(
            None
        )
        squares = replace(self, values=centred.square_()).weighted_sum(None)
        return squares.addcmul_(mean * absent, mean).div_(self.count)

    def dot(self, direction: Tensor) -> Tensor:
        return flat(direction[self.indices].mul_(self.values)).sum(1)

    def gram(self, keep: Tensor | None) -> Tensor:
        # Only the rows that somebody looked up matter.
        used, indices = self.indices.unique(return_inverse=True)
        compact = Rows(indices, self.values, len(used))
        return Form.gram(compact, None if keep is None else keep[used])


def _add_rows(values: Tensor, places: Tensor, rows: int) -> Tensor:
    """[samples, rows, columns], with ``values[n, t]`` added to row ``places[n, t]``."""
    count, _, columns = values.shape
    starts = torch.arange(count, device=places.device)[:, None] * rows
    values = widened(values)
    table = values.new_zeros(count * rows, columns)
    table.index_add_(0, (places + starts).flatten(), values.flatten(0, 1))
    return table.view(count, rows, columns)

"""What every form can do, and how to do it from a few dense samples at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import reduce
from math import prod

import torch
from torch import Tensor

from eachgrad.kernels.masking import masked
from eachgrad.precision import wide_dtype, widened

CHUNK_VALUES = 2**22  # Dense gradients are formed this many values at a time, or one sample's.
_GRAM_CHUNKS = 16  # A Gram matrix forms each pair of chunks, so its chunks are longer.
_ROUNDINGS = 4  # Units in the last place that a weighted sum may be off by.

PerSampleMap = Callable[[Tensor], Tensor]


def chunks(count: int, values_each: int) -> Iterator[slice]:
    """Split ``count`` samples into runs of about ``CHUNK_VALUES`` values."""
    length = max(CHUNK_VALUES // max(values_each, 1), 1)
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def per_sample_view(values: Tensor, like: Tensor) -> Tensor:
    """``values``, of shape [N], shaped to broadcast against ``like``, of shape [N, ...]."""
    return values.view(-1, *[1] * (like.dim() - 1))


def flat(grads: Tensor) -> Tensor:
    return grads if grads.dim() == 2 else grads.reshape(len(grads), prod(grads.shape[1:]))


def squared_lengths(grads: Tensor) -> Tensor:
    """The sum of squares over all dimensions but the first."""
    if grads.dim() == 1:
        return grads.square()
    # One long float32 accumulation loses digits, so reduce in two stages.
    lengths: Tensor = torch.linalg.vector_norm(grads, dim=tuple(range(2, grads.dim())) or 1)
    return lengths.square() if grads.dim() == 2 else lengths.square().sum(1)


class Form(ABC):
    """The gradients ``G[n]``, each of shape ``shape``, of N samples.

    Its tensors are float32 or wider, and hold the samples on dimension 0. ``keep`` and
    ``direction`` have the shape ``shape``. Every method but ``dense`` returns a fresh tensor.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """The per-sample tensors that the form refers to."""

    @abstractmethod
    def map(self, change: PerSampleMap) -> "Form":
        """The same form, with ``change`` applied to each of its tensors."""

    @abstractmethod
    def dense(self) -> Tensor:
        """``G``, of shape [N, *shape]."""

    @abstractmethod
    def scaled(self, factor: float) -> "Form": ...

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """The name of the form, and of the kernel behind its norms."""

    @property
    def count(self) -> int:
        return len(self.tensors()[0])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of every result: that of the tensors, or float32 if they are narrower."""
        return wide_dtype(self.tensors()[0].dtype)

    def widened(self) -> "Form":
        """The same gradients, from tensors of ``dtype``."""
        return self.map(widened) if any(t.itemsize < 4 for t in self.tensors()) else self

    def compacted(self) -> "Form":
        """The same gradients, written out if they are smaller than their factors and no slower."""
        return self

    def select(self, samples: slice | Tensor) -> "Form":
        return self.map(lambda tensor: tensor[samples])

    def without(self, dropped: Tensor) -> "Form":
        """Zero the samples in the mask ``dropped``, even those that hold NaN."""
        return self.map(lambda tensor: tensor.masked_fill(per_sample_view(dropped, tensor), 0))

    def dense_chunks(self, length: int = 1) -> Iterator[tuple[slice, Tensor]]:
        for samples in chunks(self.count, prod(self.shape) // length):
            yield samples, self.select(samples).dense()

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        """``|keep * G[n]|²``, of shape [N]."""
        return torch.cat([squared_lengths(masked(part, keep)) for _, part in self.dense_chunks()])

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        """``Σ weights[n] G[n]``."""
        parts = (
            part.sum(0) if weights is None else (weights[samples] @ flat(part)).view(self.shape)
            for samples, part in self.dense_chunks()
        )
        return reduce(Tensor.add_, parts)

    def sum_of_squares(self) -> Tensor:
        """``Σ G[n]²``."""
        return reduce(Tensor.add_, (part.square().sum(0) for _, part in self.dense_chunks()))

    def variance(self) -> Tensor:
        """``Σ (G[n] − mean)² / N``."""
        mean = self.weighted_sum(None).div_(self.count)
        return self.sum_of_squares().div_(self.count).addcmul_(mean, mean, value=-1).clamp_(min=0)

    def dot(self, direction: Tensor) -> Tensor:
        """``⟨G[n], direction⟩``, of shape [N]."""
        return torch.cat([flat(part) @ direction.flatten() for _, part in self.dense_chunks()])

    def gram(self, keep: Tensor | None) -> Tensor:
        """``⟨keep * G[m], G[n]⟩``, of shape [N, N]."""
        rows = []
        for samples, part in self.dense_chunks(_GRAM_CHUNKS):
            first = flat(masked(part, keep))
            others = (
                first if other == samples else flat(masked(self.select(other).dense(), keep))
                for other in chunks(self.count, prod(self.shape) // _GRAM_CHUNKS)
            )
            rows.append(torch.cat([first @ second.T for second in others], dim=1))
        return torch.cat(rows)


def guarded(form: Form, total: Tensor, squares: Tensor, trusted_share: float) -> Tensor:
    """The squared norms ``total``, redone densely where they cancelled most of ``squares``."""
    doubtful = (~(total >= trusted_share * squares)).nonzero().flatten()
    if len(doubtful):
        # The sum that this norm will scale has the rounding error of its larger parts.
        rounding = _ROUNDINGS * torch.finfo(total.dtype).eps * squares[doubtful].sqrt()
        norms = Form.squared_norms(form.select(doubtful), None).sqrt()
        total[doubtful] = (norms + rounding).square()
    return total

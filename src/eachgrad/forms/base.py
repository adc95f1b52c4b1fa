"""What every form can do, and how to do it from a few dense samples at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import reduce
from math import prod

import torch
from torch import Tensor

from eachgrad.kernels.dense import flat, squared_lengths, weighted_sums
from eachgrad.kernels.devices import chunk_values
from eachgrad.kernels.masking import masked
from eachgrad.kernels.waiting import mended
from eachgrad.precision import wide_dtype, widened

__all__ = ["Form", "PerSampleMap", "chunks", "flat", "guarded", "squared_lengths"]

CHUNK_VALUES = 2**22  # The host forms dense gradients this many values at a time, or one sample's.
_GRAM_CHUNKS = 16  # A Gram matrix forms each pair of chunks, so its chunks are longer.
_ROUNDINGS = 4  # Units in the last place that a weighted sum may be off by.
_MOST_ERROR = 2.0**-9  # Of a squared norm from Gram matrices, as a share of it.
_TRUSTED_VARIANCE = 2.0**-5  # As a share of the mean square, from which it is a difference.

PerSampleMap = Callable[[Tensor], Tensor]


def chunks(count: int, values_each: int, device: torch.device) -> Iterator[slice]:
    """Split ``count`` samples into runs of as many values as suit ``device``."""
    length = max(chunk_values(CHUNK_VALUES, device) // max(values_each, 1), 1)
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


class Form(ABC):
    """The gradients ``G[n]``, each of shape ``shape``, of N samples.

    Its tensors hold the samples on dimension 0, and may be as narrow as autocast left them.
    ``keep`` and ``direction`` have the shape ``shape``. Every result, like ``weights`` and
    ``direction``, is of ``dtype``, and every one but that of ``dense`` is a fresh tensor.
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

    @property
    def device(self) -> torch.device:
        return self.tensors()[0].device

    def widened(self) -> "Form":
        """The same gradients, from tensors of ``dtype``."""
        return self.map(widened) if any(t.itemsize < 4 for t in self.tensors()) else self

    def compacted(self) -> "Form":
        """The same gradients, written out if they are smaller than their factors and no slower."""
        return self

    def select(self, samples: slice | Tensor) -> "Form":
        return self.map(lambda tensor: tensor[samples])

    def dense_chunks(self, length: int = 1) -> Iterator[tuple[slice, Tensor]]:
        for samples in chunks(self.count, prod(self.shape) // length, self.device):
            yield samples, self.select(samples).dense()

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        """``|keep * G[n]|²``, of shape [N]."""
        return torch.cat([squared_lengths(masked(part, keep)) for _, part in self.dense_chunks()])

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        """``Σ weights[n] G[n]``, to which a weight of zero adds zero even if ``G[n]`` is NaN."""
        parts = (
            part.sum(0) if weights is None else weighted_sums([part], [weights[samples]])[0]
            for samples, part in self.dense_chunks()
        )
        return reduce(Tensor.add_, parts)

    def sum_of_squares(self) -> Tensor:
        """``Σ G[n]²``."""
        return reduce(Tensor.add_, (part.square().sum(0) for _, part in self.dense_chunks()))

    def variance(self) -> Tensor:
        """``Σ (G[n] − mean)² / N``."""
        mean = self.weighted_sum(None).div_(self.count)
        squares = self.sum_of_squares().div_(self.count)
        variance = squares.addcmul(mean, mean, value=-1)
        is_finite = squares.isfinite() | ~mean.isfinite()
        if not (variance < squares.mul_(_TRUSTED_VARIANCE)).any() and is_finite.all():
            return variance
        # A large mean has cancelled the digits, so take it away before squaring.
        rest, squares = torch.zeros_like(mean), squares.zero_()
        for _, part in self.dense_chunks():
            centred = part - mean
            rest += centred.sum(0)
            squares += centred.square_().sum(0)
        return squares.div_(self.count).sub_(rest.div_(self.count).square_()).clamp_(min=0)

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
                for other in chunks(self.count, prod(self.shape) // _GRAM_CHUNKS, self.device)
            )
            rows.append(torch.cat([first @ second.T for second in others], dim=1))
        return torch.cat(rows)


def guarded(form: Form, total: Tensor, squares: Tensor, trusted_share: float) -> Tensor:
    """The squared norms ``total``, mended where they cancelled most of ``squares``."""

    def densely(samples: Tensor) -> Tensor:
        # The sum that this norm will scale has the rounding error of its larger parts.
        rounding = _ROUNDINGS * torch.finfo(total.dtype).eps * squares[samples].sqrt()
        return (Form.squared_norms(form.select(samples), None).sqrt() + rounding).square()

    def raised() -> Tensor:
        return total.clamp(min=0).add_(squares, alpha=_MOST_ERROR)

    return mended(total, total >= trusted_share * squares, densely, raised)

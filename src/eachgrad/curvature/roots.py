"""Square roots ``S``, with ``S Sᵀ`` the Hessian of a loss by the model's outputs.

Each has as many columns as the outputs have values, and links no two samples. So one tensor of
coefficients, shaped like the outputs, picks a column or a mixture of them for every sample at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class Root(ABC):
    @abstractmethod
    def times(self, coefficients: Tensor) -> Tensor:
        """``S coefficients``, for a stack of them on one more dimension in front."""

    @abstractmethod
    def hessian_times(self, vector: Tensor) -> Tensor:
        """``S Sᵀ vector``."""

    @abstractmethod
    def sizes(self) -> Tensor:
        """A tensor like the outputs that is zero where the column is."""

    def slim(self) -> "Root":
        """Another root of the same matrix, with as few non-zero columns as possible."""
        return self


class Pointwise(Root):
    """A diagonal Hessian."""

    def __init__(self, diagonal: Tensor) -> None:
        self._diagonal, self._root = diagonal, diagonal.sqrt()

    def times(self, coefficients: Tensor) -> Tensor:
        return self._root * coefficients

    def hessian_times(self, vector: Tensor) -> Tensor:
        return self._diagonal * vector

    def sizes(self) -> Tensor:
        return self._root


class Softmax(Root):
    """``w (diag p − p pᵀ)`` along dimension 1. Column ``c`` is ``sqrt(w p[c]) (e_c − p)``."""

    def __init__(self, probabilities: Tensor, weights: Tensor) -> None:
        self._probabilities = probabilities  # [N, classes, *positions]
        self._weights = weights  # [N, 1, *positions]
        self._sizes = (weights * probabilities).sqrt()

    def times(self, coefficients: Tensor) -> Tensor:
        scaled = self._sizes * coefficients
        return scaled - self._probabilities * scaled.sum(2, keepdim=True)

    def hessian_times(self, vector: Tensor) -> Tensor:
        mean = (self._probabilities * vector).sum(1, keepdim=True)
        return self._weights * self._probabilities * (vector - mean)

    def sizes(self) -> Tensor:
        return self._sizes

    def slim(self) -> Root:
        return _TriangularSoftmax(self._probabilities, self._weights)


class _TriangularSoftmax(Softmax):
    """The Cholesky factor, whose last column is zero: C classes need C − 1 passes.

    With ``r[c]`` the probability of the classes after ``c``, column ``c`` is
    ``sqrt(w p[c] r[c] / (p[c] + r[c]))`` times one at ``c`` and ``−p / r[c]`` after it. It has no
    ``1 − p``, so a confident prediction loses no digits.
    """

    def __init__(self, probabilities: Tensor, weights: Tensor) -> None:
        super().__init__(probabilities, weights)
        from_here = probabilities.flip(1).cumsum(1).flip(1)
        later = torch.cat([from_here[:, 1:], torch.zeros_like(from_here[:, :1])], dim=1)
        self._sizes = torch.where(later == 0, 0, self._sizes * (later / from_here).sqrt())
        self._slopes = torch.where(later == 0, 0, self._sizes / later)

    def times(self, coefficients: Tensor) -> Tensor:
        column = self._sizes * coefficients
        earlier = (self._slopes * coefficients).cumsum(2)[:, :, :-1]
        column[:, :, 1:] -= self._probabilities[:, 1:] * earlier
        return column


class Blocks(Root):
    """One dense block for each index of the dimensions other than ``dims``."""

    def __init__(self, factors: Tensor, dims: Sequence[int], shape: Sequence[int]) -> None:
        self._factors = factors  # [*other dimensions, block, block]
        self._dims, self._shape = tuple(dims), tuple(shape)

    def times(self, coefficients: Tensor) -> Tensor:
        dims = tuple(dim + 1 for dim in self._dims)
        columns = self._factors @ blocked(coefficients, dims).movedim(0, -1)
        return unblocked(columns.movedim(-1, 0), dims, coefficients.shape)

    def hessian_times(self, vector: Tensor) -> Tensor:
        coefficients = self._factors.mT @ blocked(vector, self._dims)[..., None]
        return self._restored(self._factors @ coefficients)

    def sizes(self) -> Tensor:
        return self._restored(self._factors.abs().amax(-2))

    def _restored(self, values: Tensor) -> Tensor:
        return unblocked(values, self._dims, self._shape)


def blocked(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """``values`` with ``dims`` joined into one last dimension."""
    moved = values.movedim(dims, tuple(range(-len(dims), 0)))
    return moved.reshape(*moved.shape[: moved.dim() - len(dims)], -1)


def unblocked(values: Tensor, dims: tuple[int, ...], shape: Sequence[int]) -> Tensor:
    others = [size for dim, size in enumerate(shape) if dim not in dims]
    moved = values.reshape([*others, *(shape[dim] for dim in dims)])
    return moved.movedim(tuple(range(-len(dims), 0)), dims)

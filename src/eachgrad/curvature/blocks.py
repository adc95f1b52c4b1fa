"""One parameter's block of a curvature matrix, with its algebra."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.curvature.memory import check_room
from eachgrad.errors import InvalidArgument
from eachgrad.forms import Move, moments
from eachgrad.gradients.arguments import is_scalar
from eachgrad.gradients.result import exact_arithmetic
from eachgrad.graph.nodes import Shape

BlockKind: TypeAlias = Literal["kronecker", "full", "diagonal"]
Views: TypeAlias = Sequence[tuple[Move, Shape]]  # From the parameter to the layer's weight.
Spectrum: TypeAlias = tuple[Tensor, list[Tensor]]


class Block:
    """A positive semi-definite matrix over one parameter's values, in row-major order.

    ==========  ========================  ===========================================
    ``kind``    ``factors``               the matrix
    ==========  ========================  ===========================================
    kronecker   ``(rows, columns)``       ``kron(rows, columns)``
    full        ``(matrix,)``             ``matrix``
    diagonal    ``(vector,)``             ``diag(vector)``
    ==========  ========================  ===========================================

    A grouped weight has one pair of factors per group, stacked on dimension 0.

    >>> block = Block("kronecker", (torch.eye(2), torch.full((1, 1), 3.0)), (2, 1))
    >>> block.solve(torch.tensor([[4.0], [8.0]]), damping=1.0).flatten()
    tensor([1., 2.])
    """

    _decomposed: tuple[list[tuple[Tensor, int]], Spectrum] | None = None

    def __init__(
        self,
        kind: BlockKind,
        factors: tuple[Tensor, ...],
        shape: Sequence[int],
        views: Views = (),
        averaged: tuple[int, float] = (1, 1.0),
    ) -> None:
        self.kind = kind
        self.factors = factors
        self.shape = tuple(shape)
        """The parameter's shape."""
        self._views = tuple(views)
        self._averaged = averaged  # Which factor is a mean of inputs, and over how many.

    def __repr__(self) -> str:
        return f"Block({self.kind}, {', '.join(str(list(f.shape)) for f in self.factors)})"

    def __add__(self, other: "Block") -> "Block":
        """The block of two batches together, for a criterion with ``reduction="sum"``."""
        if not isinstance(other, Block):
            return NotImplemented
        # An expert that no sample of a batch reached has a zero diagonal there.
        for one, another in ((self, other), (other, self)):
            if one.kind == "diagonal" and one.shape == another.shape and not one.factors[0].any():
                return another
        (side, count), (other_side, other_count) = self._averaged, other._averaged
        alike = (repr(self), self.shape, self._views) == (repr(other), other.shape, other._views)
        if not alike or side != other_side:
            raise InvalidArgument(
                f"Cannot add {self} and {other}. Add blocks of one parameter, made with the same "
                "options."
            )
        factors = [mine + theirs for mine, theirs in zip(self.factors, other.factors, strict=True)]
        if self.kind == "kronecker":
            share = other_count / (count + other_count)
            factors[side] = self.factors[side].lerp(other.factors[side], share)
        return Block(
            self.kind, tuple(factors), self.shape, self._views, (side, count + other_count)
        )

    def dense(self) -> Tensor:
        """Return the matrix, of shape [P, P] for a parameter of P values."""
        first, size = self.factors[0], math.prod(self.shape)
        what = f"The dense block of a parameter of shape {list(self.shape)}"
        check_room(2 * size**2 * first.itemsize, first.device, what, "Use matvec or solve.")
        if self.kind != "kronecker":
            return first.clone() if self.kind == "full" else first.diag()
        pairs = zip(*(factor.contiguous() for factor in self._matrices), strict=True)
        matrix: Tensor = torch.block_diag(*(torch.kron(rows, columns) for rows, columns in pairs))
        places = self._order.argsort()
        return matrix[places[:, None], places] if self._views else matrix

    def matvec(self, v: Tensor) -> Tensor:
        """Return the matrix times ``v``, which has the parameter's shape, or is a stack of such."""
        arranged = self._arranged(v)
        if self.kind == "diagonal":
            return self._restored(arranged * self.factors[0][:, None], v)
        return self._restored(_between(arranged, self._matrices), v)

    def solve(self, v: Tensor, damping: float, *, power: float = 1.0) -> Tensor:
        """Return ``(matrix + damping I)^−power v``, exactly, for a ``v`` as in ``matvec``.

        With ``power=0.5``, standard normal noise becomes a draw whose precision is that matrix.
        The first call takes the factors' eigenvectors, and later ones reuse them until a factor
        changes.
        """
        arranged, bases = self._arranged(v), self._spectrum[1]
        scaled = _between(arranged, [basis.mT for basis in bases]) * self._damped(damping) ** -power
        return self._restored(_between(scaled, bases), v)

    def logdet(self, damping: float) -> Tensor:
        """Return ``log det(matrix + damping I)``."""
        return self._damped(damping).log().sum()

    @property
    def _matrices(self) -> list[Tensor]:
        """The factors, each as [groups, size, size]."""
        return [factor.reshape(-1, *factor.shape[-2:]) for factor in self.factors]

    @property
    def _spectrum(self) -> Spectrum:
        """The eigenvalues, [groups, rows, columns], and each factor's eigenvectors."""
        # An optimiser that keeps running averages replaces the factors, or changes them in place.
        now = [
            (factor, 0 if factor.is_inference() else internals.version(factor))
            for factor in self.factors
        ]
        if self._decomposed is None or not all(
            old is new and before == after
            for (old, before), (new, after) in zip(self._decomposed[0], now, strict=True)
        ):
            self._decomposed = now, self._decompose()
        return self._decomposed[1]

    def _decompose(self) -> Spectrum:
        if self.kind == "diagonal":
            return self.factors[0][:, None], []
        if not all(factor.isfinite().all() for factor in self.factors):
            raise InvalidArgument(f"{self} holds NaN or inf. Remove the samples that cause them.")
        (rows, *columns), bases = zip(*map(moments.spectrum, self._matrices), strict=True)
        products = rows[..., None] * (columns[0][:, None] if columns else 1)
        return products, list(bases)

    def _damped(self, damping: Any) -> Tensor:
        if not is_scalar(damping) or not 0 <= damping < math.inf:
            raise InvalidArgument(f"damping is {damping!r}. Give a finite number, 0 or more.")
        values = self._spectrum[0]
        if damping == 0 and (values <= torch.finfo(values.dtype).eps * values.max()).any():
            raise InvalidArgument(f"{self} is singular. Give a positive damping.")
        damped: Tensor = values + damping
        return damped

    @cached_property
    def _order(self) -> Tensor:
        """The place in the parameter of each value of the weight as its layer sees it."""
        places = torch.arange(math.prod(self.shape), device=self.factors[0].device).view(self.shape)
        for move, shape in self._views:
            places = move.view(places, shape)
        return places.flatten()

    def _arranged(self, v: Any) -> Tensor:
        """``v`` as [stack, groups, rows, columns]."""
        if not isinstance(v, Tensor) or v.shape[max(v.dim() - len(self.shape), 0) :] != self.shape:
            found = f"has shape {list(v.shape)}" if isinstance(v, Tensor) else "is no tensor"
            raise InvalidArgument(
                f"v {found}. Give a tensor of the parameter's shape, {list(self.shape)}, or a "
                "stack of them."
            )
        stack = math.prod(v.shape[: v.dim() - len(self.shape)])
        flat = v.to(self.factors[0]).reshape(stack, math.prod(self.shape))
        sizes = [factor.shape[-1] for factor in self.factors]
        groups = math.prod(self.factors[0].shape[:-2])
        flat = flat[:, self._order] if self._views else flat
        return flat.reshape(stack, groups, *[*sizes, 1][:2])

    def _restored(self, arranged: Tensor, v: Tensor) -> Tensor:
        flat = arranged.flatten(1)
        return (flat[:, self._order.argsort()] if self._views else flat).reshape(v.shape)


def _between(arranged: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """The Kronecker product of up to two ``matrices``, times the flattened ``arranged``."""
    recording = torch.is_grad_enabled()
    with exact_arithmetic(arranged.device), torch.set_grad_enabled(recording):
        for matrix, equation in zip(matrices, ("gar,sgrc->sgac", "gbc,sgrc->sgrb"), strict=False):
            arranged = torch.einsum(equation, matrix, arranged)
    return arranged

"""What the Gauss-Newton matrix and the Hessian share: products with vectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from eachgrad.curvature.half import has_float16, magnitude
from eachgrad.extras import needs_extra
from eachgrad.gradients import arguments
from eachgrad.gradients.result import exact_arithmetic
from eachgrad.graph.walk import Graph
from eachgrad.precision import wide_dtype


class SymmetricMatrix(ABC):
    """A P × P matrix over the trainable parameters, which is never written out."""

    def __init__(
        self, parameters: Mapping[str, Tensor], graph: Graph, device: torch.device
    ) -> None:
        self._is_half = has_float16(graph)
        self._parameters = dict(parameters)
        self._device = device
        self._sizes = [parameter.numel() for parameter in parameters.values()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sum(self._sizes)} × {sum(self._sizes)})"

    @abstractmethod
    def _product(self, directions: Sequence[Tensor]) -> Sequence[Tensor]:
        """One tensor per parameter, in and out."""

    @overload
    def matvec(self, v: Mapping[str, Tensor]) -> dict[str, Tensor]: ...
    @overload
    def matvec(self, v: Tensor) -> Tensor: ...
    def matvec(self, v: Mapping[str, Tensor] | Tensor) -> dict[str, Tensor] | Tensor:
        """Return the whole matrix times ``v``, in the form that ``v`` has.

        ``v`` maps every parameter's name to a tensor of its shape, or is one flat tensor with the
        parameters' values end to end.
        """
        if not isinstance(v, Tensor):
            arguments.check_direction(v, self._parameters, "v")
            products = self._matvec([v[name] for name in self._parameters])
            return dict(zip(self._parameters, products, strict=True))
        arguments.check_shape("v", v, (sum(self._sizes),), "or a mapping from names to tensors")
        return torch.cat(
            [part.flatten().to(v.device) for part in self._matvec(v.split(self._sizes))]
        )

    def linear_operator(self) -> Any:
        """Return the matrix as a ``scipy.sparse.linalg.LinearOperator`` on flat arrays."""
        with needs_extra("curvature"):
            from scipy.sparse.linalg import LinearOperator

        wide = any(parameter.dtype == torch.float64 for parameter in self._parameters.values())
        shape = (sum(self._sizes),) * 2
        return LinearOperator(
            shape, self._times, self._times, dtype="float64" if wide else "float32"
        )

    def _times(self, array: Any) -> Any:
        if array.dtype.kind == "c":
            return self._times(array.real) + 1j * self._times(array.imag)
        return self.matvec(torch.from_numpy(array.flatten())).cpu().numpy()

    def _matvec(self, parts: Sequence[Tensor]) -> list[Tensor]:
        parameters = self._parameters.values()
        with exact_arithmetic(self._device):
            pairs = zip(parts, parameters, strict=True)
            directions = [
                part.detach().to(p.device, wide_dtype(p.dtype)).view_as(p) for part, p in pairs
            ]
            size = magnitude(directions) if self._is_half else None
            if size is not None:
                directions = [direction / size.to(direction) for direction in directions]
            # Autograd may hand one tensor to two parameters, or an expanded one.
            products = zip(self._product(directions), directions, strict=True)
            results = [like.new_empty(like.shape).copy_(product) for product, like in products]
            return results if size is None else [result.mul_(size.to(result)) for result in results]

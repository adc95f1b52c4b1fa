"""What the three closure extensions share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss, losses_of
from eachgrad.compat.backpack._recording import ModuleCall, busy
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values, ready
from eachgrad.compat.backpack.extensions.secondorder.base import (
    SecondOrderBackpropExtension,
    parameters_below,
)
from eachgrad.curvature.jacobian import forward_product
from eachgrad.curvature.pullback import pulled_back
from eachgrad.errors import InvalidArgument
from eachgrad.gradients.result import exact_arithmetic
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Shape
from eachgrad.graph.walk import Graph

__all__: list[str] = []

MatrixProduct: TypeAlias = Callable[[Tensor], Tensor]
Terms: TypeAlias = Callable[[Edge, Tensor | None], Sequence[MatrixProduct]]
"""From a parameter with its edge, or a module's output edge alone, to the terms of its block."""


class MatrixProducts(SecondOrderBackpropExtension):
    _needs_graph_afterwards = True

    @abstractmethod
    def _terms(self, backward: Backward, losses: list[Loss]) -> Terms:
        """Check what can be checked now. The rest waits for a closure's first call."""

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        losses = losses_of(backward)
        terms = self._terms(backward, losses)

        def arriving(call: ModuleCall) -> MatrixProduct:
            edge = backward.edge(call.outputs[0])
            assert edge is not None
            return _closure(terms, edge, None, call.output_shapes[0])

        parameters = parameters_below(backward, losses).items()
        closures = {n: _closure(terms, nodes.edge_of(p), p, tuple(p.shape)) for n, p in parameters}
        return ready(closures), arriving


def _closure(terms: Terms, edge: Edge, parameter: Tensor | None, shape: Shape) -> MatrixProduct:
    products = cache(lambda: terms(edge, parameter))

    def multiply(mat: Any) -> Tensor:
        if not isinstance(mat, Tensor) or not mat.dim() or mat.shape[1:] != shape:
            raise InvalidArgument(
                f"The closure takes a stack of V tensors, of shape {['V', *shape]}. For one "
                "vector, pass v.unsqueeze(0)."
            )
        with busy(), exact_arithmetic(mat.device):
            result = torch.zeros_like(mat, memory_format=torch.contiguous_format)
            for row, v in zip(result, mat, strict=True):
                for product in products():
                    row += product(v).reshape(shape)
            return result

    return multiply


def sandwich(above: Edge, middle: MatrixProduct, edge: Edge) -> MatrixProduct:
    """``Jᵀ middle J``, for the Jacobian of ``above`` by ``edge``."""
    forward = forward_product(Graph(above, [edge]), [edge])
    return lambda v: pulled_back([above], [middle(forward([v]))], [edge])[0]

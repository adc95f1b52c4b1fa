"""Products with a transposed Jacobian."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.curvature.double_backward import mending
from eachgrad.graph import nodes
from eachgrad.graph.walk import Graph

__all__ = ["L_op", "transposed_jacobian_vector_product"]

OneOrMore: TypeAlias = Tensor | Iterable[Tensor]


def as_tuple(tensors: OneOrMore) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def L_op(
    ys: OneOrMore, xs: OneOrMore, ws: OneOrMore, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return ``Jᵀ ws`` for the Jacobian of ``ys`` by ``xs``: one tensor for each of ``xs``."""
    return vector_product(ys, xs, ws, retain_graph, detach)


def vector_product(
    ys: OneOrMore,
    xs: OneOrMore,
    ws: OneOrMore,
    retain_graph: bool,
    detach: bool,
    linear: bool = False,
) -> tuple[Tensor, ...]:
    """With ``linear``, the result will be differentiated by ``ws`` alone."""
    xs = as_tuple(xs)
    live = [(y, w) for y, w in zip(as_tuple(ys), as_tuple(ws), strict=True) if y.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, xs))
    outputs, cotangents = zip(*live, strict=True)
    graphs = (Graph(nodes.edge_of(y), list(map(nodes.edge_of, xs))) for y in outputs)
    with mending(() if detach else graphs, linear=linear):
        return torch.autograd.grad(
            outputs, xs, cotangents, retain_graph, not detach, materialize_grads=True
        )


def transposed_jacobian_vector_product(
    f: OneOrMore, x: OneOrMore, v: OneOrMore, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    return L_op(f, x, v, retain_graph, detach)

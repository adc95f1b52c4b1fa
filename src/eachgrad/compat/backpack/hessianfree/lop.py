"""Products with a transposed Jacobian."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.curvature.twice import mending
from eachgrad.graph import nodes
from eachgrad.graph.walk import Graph

Tensors: TypeAlias = Tensor | Iterable[Tensor]


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def L_op(
    ys: Tensors, xs: Tensors, ws: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return ``Jᵀ ws`` for the Jacobian of ``ys`` by ``xs``: one tensor for each of ``xs``."""
    live = [(y, w) for y, w in zip(as_tuple(ys), as_tuple(ws), strict=True) if y.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, as_tuple(xs)))
    outputs, cotangents = zip(*live, strict=True)
    graphs = [] if detach else [Graph(nodes.edge_of(output), []) for output in outputs]
    with mending({node for graph in graphs for node in graph.all_nodes}):
        return torch.autograd.grad(
            outputs, as_tuple(xs), cotangents, retain_graph, not detach, materialize_grads=True
        )


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    return L_op(f, x, v, retain_graph, detach)

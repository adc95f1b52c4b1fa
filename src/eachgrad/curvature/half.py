"""Scales for float16, in which the gradients of a mean over many pixels would underflow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.curvature.pullback import pulled_back
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge
from eachgrad.graph.walk import Graph

_HEADROOM = 2.0**8  # For second derivatives, which may be larger than the first.


def has_float16(graph: Graph) -> bool:
    return any(nodes.metadata(edge).dtype == torch.float16 for edge in graph.shapes)


def magnitude(tensors: Sequence[Tensor]) -> Tensor:
    """A power of two near the largest value, so that dividing by it rounds nothing."""
    sizes = [t.abs().nan_to_num(0, 0).max().to(tensors[0].device) for t in tensors if t.numel()]
    largest = torch.stack(sizes).max()
    return torch.where(largest > 0, largest.log2().floor().exp2(), 1)


def loss_scale(graph: Graph, weights: Tensor, targets: Sequence[Edge]) -> float:
    """A factor for the loss that leaves its gradients well short of overflow."""
    for power in range(40, 8, -4) if has_float16(graph) else ():
        grads = pulled_back([graph.root], [weights * 2.0**power], targets)
        if all(grad.isfinite().all() for grad in grads):
            return 2.0**power / _HEADROOM
    return 1.0

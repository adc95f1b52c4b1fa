"""Vector-Jacobian products between edges of a graph, by autograd itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge


def conformed(values: Tensor, edge: Edge) -> Tensor:
    """``values`` with the shape, dtype and device of a gradient at ``edge``."""
    meta = nodes.metadata(edge)
    return values.to(meta.device, meta.dtype).reshape(list(meta.shape))


def pulled_back(
    sources: Sequence[Edge],
    cotangents: Sequence[Tensor],
    targets: Sequence[Edge],
    *,
    create_graph: bool = False,
    batched: bool = False,
) -> list[Tensor]:
    """A vector-Jacobian product that keeps the graph, with dense zeros where nothing arrives.

    With ``batched``, the cotangents and the results have one more dimension in front.
    """
    leading = list(cotangents[0].shape[:1]) if batched and cotangents else []

    def product(*vectors: Tensor) -> list[Tensor]:
        grads: Sequence[Tensor | None] = [None] * len(targets)
        if sources:
            grads = torch.autograd.grad(
                nodes.gradient_edges(sources),
                nodes.gradient_edges(targets),
                list(map(conformed, vectors, sources)),
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        return list(map(_dense, grads, targets))

    with torch.set_grad_enabled(create_graph):
        if not leading:
            return product(*cotangents)
        return for_each_row(product, cotangents)


def for_each_row(product: Callable[..., list[Tensor]], stacks: Sequence[Tensor]) -> list[Tensor]:
    if len(stacks[0]) > 1:
        try:
            return list(internals.quiet_vmap(lambda *row: tuple(product(*row)))(*stacks))
        except RuntimeError:
            pass  # Some backward functions cannot be batched. A real fault will raise again.
    rows = [product(*row) for row in zip(*stacks, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _dense(grad: Tensor | None, edge: Edge) -> Tensor:
    if grad is None:
        return nodes.zeros(edge)
    return grad.to_dense() if grad.is_sparse else grad

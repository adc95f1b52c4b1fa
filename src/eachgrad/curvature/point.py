"""A place in an autograd graph at which every element belongs to one sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Shape


@dataclass(frozen=True)
class Point:
    """The model's outputs, or a hidden layer's. Its methods take any shape with the right size."""

    edge: Edge
    layout: Layout  # A regular one.
    anchor: object  # Whatever keeps the graph alive; an edge alone does not.

    @classmethod
    def of(cls, tensor: Tensor) -> "Point":
        """For a tensor that has its samples on dimension 0."""
        layout = Layout.along(tuple(tensor.shape), 0, len(tensor))
        # An in-place change would give `tensor` another node, so hold on to this one.
        return cls(nodes.edge_of(tensor), layout, torch.autograd.graph.get_gradient_edge(tensor))

    @property
    def count(self) -> int:
        return self.layout.period

    @property
    def shape(self) -> Shape:
        return tuple(nodes.metadata(self.edge).shape)

    @property
    def width(self) -> int:
        """How many values one sample has."""
        return prod(self.shape) // self.count

    def zeros(self) -> Tensor:
        meta = nodes.metadata(self.edge)
        return torch.zeros(self.shape, dtype=meta.dtype, device=meta.device)

    def rows(self, values: Tensor) -> Tensor:
        """``values`` as [N, width]."""
        turns = values.reshape(-1, self.count, self.layout.block)
        return turns.transpose(0, 1).reshape(self.count, -1)

    def from_rows(self, rows: Tensor) -> Tensor:
        """The inverse of ``rows``. One row stands for all samples."""
        turns = rows.expand(self.count, self.width).reshape(self.count, -1, self.layout.block)
        return turns.transpose(0, 1).reshape(self.shape)

    def unit(self, index: int, like: Tensor) -> Tensor:
        """One at each sample's value number ``index``, and zero elsewhere."""
        row = like.new_zeros(self.width)
        row[index] = 1
        return self.from_rows(row)

    def owners(self, device: torch.device) -> Tensor:
        """Each element's sample."""
        return self.from_rows(torch.arange(self.count, device=device)[:, None])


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
        return _for_each_row(product, cotangents)


def _for_each_row(product: Callable[..., list[Tensor]], stacks: Sequence[Tensor]) -> list[Tensor]:
    if len(stacks[0]) > 1:
        try:
            # Unlike torch.vmap, this loops without a warning where a batching rule is missing.
            return list(torch._vmap_internals._vmap(lambda *row: tuple(product(*row)))(*stacks))
        except RuntimeError:
            pass  # Some backward functions cannot be batched. A real fault will raise again.
    rows = [product(*row) for row in zip(*stacks, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _dense(grad: Tensor | None, edge: Edge) -> Tensor:
    if grad is None:
        return Point(edge, Layout(1, 1), None).zeros()
    return grad.to_dense() if grad.is_sparse else grad


def keeps_apart(product: Callable[[Tensor], Tensor], labels: Tensor, like: Tensor) -> bool:
    """Whether a linear map of tensors like ``like`` links no two elements of different labels.

    Any two labels differ in some bit, so a few products show it. The test is for exact zeros, and
    holds in any precision. A NaN proves nothing: it may be the element's own.
    """
    vector = 1 + noise(like)
    for bit in range(int(labels.max()).bit_length()):
        chosen = (labels >> bit & 1).bool().expand(like.shape)
        for part in (chosen, ~chosen):
            if (product(vector * part).reshape(like.shape).nan_to_num(0) * ~part).any():
                return False
    return True


def noise(like: Tensor) -> Tensor:
    """Values in [0, 1) that are the same each time, and leave the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(like.shape, generator=generator, device="cpu").to(like)

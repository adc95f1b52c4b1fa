"""A place in an autograd graph at which every element belongs to one sample."""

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
        return nodes.zeros(self.edge)

    def rows(self, values: Tensor) -> Tensor:
        """``values`` as [N, width]."""
        return self.rows_of_each(values[None])[0]

    def from_rows(self, rows: Tensor) -> Tensor:
        """The inverse of ``rows``. One row stands for all samples."""
        return self.from_rows_of_each(rows.expand(1, self.count, self.width))[0]

    def rows_of_each(self, stack: Tensor) -> Tensor:
        turns = stack.reshape(len(stack), -1, self.count, self.layout.block)
        return turns.transpose(1, 2).reshape(len(stack), self.count, -1)

    def from_rows_of_each(self, stack: Tensor) -> Tensor:
        turns = stack.reshape(len(stack), self.count, -1, self.layout.block)
        return turns.transpose(1, 2).reshape(len(stack), *self.shape)

    def unit(self, index: int, like: Tensor) -> Tensor:
        """One at each sample's value number ``index``, and zero elsewhere."""
        row = like.new_zeros(self.width)
        row[index] = 1
        return self.from_rows(row)

    def owners(self, device: torch.device) -> Tensor:
        """Each element's sample."""
        return self.from_rows(torch.arange(self.count, device=device)[:, None])

"""Float16 scaling in which the ranks agree on the units of whatever passes between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.scaling import Scaling
from eachgrad.graph.walk import is_collective
from eachgrad.parallel.dtensor import Spread, ToLocal
from eachgrad.parallel.ranks import Ranks


class AgreedScaling(Scaling):
    def __init__(self, *arguments: Any, ranks: Sequence[Ranks], **options: Any) -> None:
        self._ranks = ranks
        super().__init__(*arguments, **options)

    def times(self, edge: Edge, grad: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(grad, DTensor):
            return super().times(edge, grad, factors, dtype)
        return Spread.of(grad).wrap(super().times(edge, grad.to_local(), factors, dtype))

    def _norms(self, edge: Edge, grad: Tensor) -> Tensor:
        return super()._norms(edge, grad.to_local() if isinstance(grad, DTensor) else grad)

    def _length(self, node: Node, edges: Sequence[Edge]) -> float | None:
        length = super()._length(node, edges)
        return length or (self._middle(edges) if self._leaves_this_rank(node) else None)

    def _chosen(self, node: Node, grads: Mapping[Edge, Tensor], units: Tensor | None) -> Tensor:
        chosen = super()._chosen(node, grads, units)
        if self._leaves_this_rank(node) or any(isinstance(g, DTensor) for g in grads.values()):
            for ranks in self._ranks:
                chosen = ranks.combined(chosen, dist.ReduceOp.MAX)
        return chosen

    def _leaves_this_rank(self, node: Node) -> bool:
        """A parameter's own shard stays here, and not every rank has one."""
        if nodes.function_class(node) is ToLocal and self._inputs[node][0] in self._ends:
            return False
        return is_collective(node) or nodes.name(node) == "_ToTorchTensorBackward"

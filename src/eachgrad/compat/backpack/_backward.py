"""One backward pass in BackPACK's terms: its modules, their parameters, and where it meets them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._penalties import refuse_penalties
from eachgrad.compat.backpack._recording import CALLS, TOKEN, EdgeKey, ModuleCall
from eachgrad.curvature.pullback import pulled_back
from eachgrad.errors import InvalidArgument
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.walk import Graph
from eachgrad.internals import LossBase


class Backward:
    def __init__(
        self,
        roots: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Any],
        create_graph: bool,
    ) -> None:
        self.roots, self.create_graph = roots, create_graph
        self._edges = [nodes.edge_of(root) for root in roots]
        self._cotangents = list(map(_filled, roots, cotangents or [None] * len(roots)))
        wanted = [nodes.edge_of(x) if isinstance(x, Tensor) else tuple(x[:2]) for x in inputs]
        graphs = [Graph(edge, wanted) for edge in self._edges]
        every = dict.fromkeys(node for graph in graphs for node in graph.all_nodes)
        self._used = {*self._edges, *(edge for node in every for edge in node.next_functions)}
        self._nodes = {node.metadata[TOKEN]: node for node in every if TOKEN in node.metadata}
        self._running = {node for graph in graphs for node in graph.order} if inputs else every
        self._ends: dict[Edge, list[ModuleCall]] = {}  # Innermost first.
        for call in dict.fromkeys(c for node in every for c in node.metadata.get(CALLS, ())):
            for edge in filter(None, map(self.edge, call.outputs)):
                self._ends.setdefault(edge, []).append(call)
        self._called = {call.module for calls in self._ends.values() for call in calls}
        running = {call for edge in self._ends for call in self.calls_ending_at(edge)}
        self.calls = sorted(running, key=lambda call: -call.started)
        """From the loss to the inputs, with each container after its children."""
        self._names: dict[Tensor, str] = {}
        self._owned = {call.module: self._name(call.module) for call in reversed(self.calls)}
        self.parameters = {name: parameter for parameter, name in self._names.items()}
        self.cache: dict[Any, Any] = {}
        """What the extensions of this pass share."""

    def edge(self, key: EdgeKey | None) -> Edge | None:
        """The edge that a call noted, if it is in this graph."""
        if key is None or key[0] not in self._nodes:
            return None
        edge = self._nodes[key[0]], key[1]
        return edge if edge in self._used else None

    def calls_ending_at(self, edge: Edge) -> list[ModuleCall]:
        return self._ends.get(edge, []) if edge[0] in self._running else []

    def parameters_of(self, module: nn.Module) -> dict[str, Tensor]:
        """The trainable ones in this graph, with those of children that are never called."""
        return self._owned[module]

    def _own(self, part: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
        yield from part.named_parameters(path, recurse=False)
        for name, child in part.named_children():
            if child not in self._called:
                yield from self._own(child, f"{path}.{name}")

    def _name(self, module: nn.Module) -> dict[str, Tensor]:
        found = {}
        for name, parameter in self._own(module, type(module).__name__):
            if parameter.requires_grad and nodes.edge_of(parameter) in self._used:
                label = f"{name} (parameter {len(self._names)})"
                found[self._names.setdefault(parameter, label)] = parameter
        return found

    def gradients_at(self, edges: Sequence[Edge], create_graph: bool = False) -> list[Tensor]:
        if list(edges) == self._edges[:1] == self._edges:
            return self._cotangents
        return pulled_back(self._edges, self._cotangents, edges, create_graph=create_graph)

    def direct_gradients_at(self, edges: Sequence[Edge]) -> list[Tensor]:
        """The same, without what reaches one of ``edges`` through another."""
        with ExitStack() as hooks:
            for node, output in edges if len(edges) > 1 else ():
                hooks.enter_context(node.register_prehook(partial(_blocked, output)))
            return self.gradients_at(edges, self.create_graph)

    def first_edges(self, stops: Callable[[Edge], object]) -> list[Edge]:
        """Where each path from the roots first ``stops``."""
        found: dict[Edge, None] = {}
        passed: set[Node] = set()
        waiting = list(self._edges)
        while waiting:
            edge = waiting.pop()
            if stops(edge):
                found[edge] = None
            elif edge[0] is not None and edge[0] not in passed:
                passed.add(edge[0])
                waiting += edge[0].next_functions
        return list(found)

    def layers_ending_at(self, edge: Edge) -> list[ModuleCall]:
        """The calls that give one value or more per sample there, innermost first."""
        calls = self.calls_ending_at(edge)
        return [c for c in calls if not isinstance(c.module, LossBase) and self.shape_at(c, edge)]

    def index_at(self, call: ModuleCall, edge: Edge) -> int:
        return [self.edge(key) for key in call.outputs].index(edge)

    def shape_at(self, call: ModuleCall, edge: Edge) -> nodes.Shape:
        return call.output_shapes[self.index_at(call, edge)]

    @cached_property
    def outputs(self) -> list[Edge]:
        """The model's outputs: the last values that an extended module made before the loss."""
        return self.first_edges(self.layers_ending_at)

    def check_terms(self) -> None:
        refuse_penalties(self._edges, set(self.outputs), self.parameters)


def _filled(root: Tensor, cotangent: Tensor | None) -> Tensor:
    if cotangent is None and root.numel() == 1:
        return torch.ones_like(root)
    if cotangent is None or cotangent.shape != root.shape:
        raise InvalidArgument(
            f"The backward pass starts from a tensor of shape {list(root.shape)}. Reduce it to one "
            "value, or pass a gradient of that shape."
        )
    return cotangent


def _blocked(output: int, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.zeros_like(grad) if k == output and grad is not None else grad
        for k, grad in enumerate(grads)
    )

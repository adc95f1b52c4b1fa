"""The part of an autograd graph that lies between a tensor and some parameters."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node, Shape

# Through these, a parameter is still plainly a parameter.
_VIEWS = frozenset(
    {"T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Alias", "Clone"}
    | {"ToCopy", "Squeeze", "Unsqueeze", "Slice", "Select", "Split", "SplitWithSizes", "Unbind"}
)


class Collective(torch.autograd.Function):
    """A Function that moves one tensor between ranks."""

    @staticmethod
    def topology() -> Callable[..., Any]:
        """What takes the engine's pass through a graph that holds this Function."""
        raise NotImplementedError


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_collective(node: Node) -> bool:
    kind = nodes.function_class(node)
    return kind is not None and issubclass(kind, Collective)


def first_collective(root: Node) -> Any:
    """The class of a ``Collective`` in the graph, or None. It is free without a process group."""
    if not has_process_group():
        return None
    return next(map(nodes.function_class, filter(is_collective, _producers_first(root))), None)


def spans_ranks(root: Node) -> bool:
    return first_collective(root) is not None


class Graph:
    """The edges on a path from ``root`` to one of ``targets``, without those of empty tensors."""

    def __init__(self, root: Edge, targets: Collection[Edge]) -> None:
        self.root = root
        self.order: list[Node] = []  # Each node comes before the nodes that made its inputs.
        self.inputs: dict[Node, dict[int, Edge]] = {}  # By slot.
        self.outputs: dict[Node, set[int]] = {}
        self.shapes: dict[Edge, Shape] = {}
        self.has_float16 = False
        self.weights: set[Edge] = set(targets)  # Parameters, and their views and casts.
        self._edges: dict[Node, list[Edge]] = {}
        self._targets = frozenset(targets)
        self.all_nodes = _producers_first(root[0])
        for node in self.all_nodes:
            self._add(node)
        reached = {root[0]: {root[1]}} if self._matters(root) else {}
        for node in reversed(self.all_nodes):
            if node in reached:
                self.order.append(node)
                self.outputs[node] = reached[node]
                self._edges[node] = [(node, output) for output in sorted(reached[node])]
                for child, output in self.inputs[node].values():
                    reached.setdefault(child, set()).add(output)

    @property
    def has_empty(self) -> bool:
        """Autograd follows empty tensors too, and so runs nodes that are not in ``order``."""
        return any(0 in shape for shape in self.shapes.values())

    def edges(self, node: Node) -> list[Edge]:
        """The edges by which gradients reach ``node``."""
        return self._edges[node]

    def _add(self, node: Node) -> None:
        if nodes.name(node) == "CheckpointFunctionBackward":
            raise EachgradError(
                "The model uses a reentrant checkpoint, which hides its parameters from the "
                "autograd graph. Pass use_reentrant=False to torch.utils.checkpoint."
            )
        slots = enumerate(node.next_functions)
        inputs = self.inputs[node] = {slot: edge for slot, edge in slots if self._matters(edge)}
        if inputs.get(0) in self.weights and (
            nodes.operation(node) in _VIEWS or is_collective(node)
        ):
            self.weights.update((node, output) for output in range(nodes.output_count(node)))

    def _matters(self, edge: Edge) -> bool:
        if edge[0] is None or not (self.inputs[edge[0]] or edge in self._targets):
            return False
        if edge not in self.shapes:
            outputs = nodes.outputs(edge[0])
            if any(like.is_nested_tensor for like in outputs):
                raise EachgradError(
                    f"{nodes.name(edge[0])} gives a nested tensor, whose shape does not say which "
                    "sample owns what. Run the layers on its rows, x.values(), and add up each "
                    "record's with torch.segment_reduce or index_add; or pad it first."
                )
            for output, like in enumerate(outputs):
                self.shapes[edge[0], output] = tuple(like.shape)
                self.has_float16 |= like.dtype == torch.float16
        return 0 not in self.shapes[edge]


def _producers_first(root: Node) -> list[Node]:
    order, seen = [], {root, None}
    stack = [(root, iter(root.next_functions))]  # No recursion: a recurrent graph is deep.
    while stack:
        node, edges = stack[-1]
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.next_functions)))
                break
        else:
            order.append(node)
            stack.pop()
    return order

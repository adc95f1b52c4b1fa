"""Terms of the loss that reach a parameter without passing an extended module's output.

Weight decay is no sample's, and is rightly in ``.grad`` alone. A term that brings a parameter
together with the samples, as a gradient penalty does, would be missing from their quantities.
"""

from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from math import prod

from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node

_SUMS = frozenset(
    "Add Sub Rsub Neg Sum Mean Stack Cat View Squeeze Unsqueeze Clone ToCopy".split()  # noqa: SIM905
)
_SCALINGS = frozenset(["Mul", "Div"])
# Given a tensor without a graph, each of these applies a parameter to data.
_LAYERS = (
    *("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv", "Conv", "Trilinear", "Cdist", "Euclidean"),
    *("Embedding", "Index", "Gather", "Take", "Native", "Prelu"),
)


def refuse_penalties(
    roots: Sequence[Edge], outputs: Collection[Edge], parameters: Mapping[str, Tensor]
) -> None:
    names = {nodes.edge_of(parameter): name for name, parameter in parameters.items()}
    for root in (root for root in roots if root not in outputs):
        reaches: dict[Node, str] = {}  # A parameter that it leads to, round the outputs.
        alone: set[Node] = set()  # Functions of the parameters, and of nothing else.
        apart: set[Node] = set()  # Sums of such functions, and of terms that pass the outputs.
        for node in _above(root, outputs):
            inputs = [edge for edge in node.next_functions if edge[0] is not None]
            bypassing = [edge[0] for edge in inputs if edge not in outputs and edge[0] in reaches]
            if bypassing or (node, 0) in names:
                reaches[node] = reaches[bypassing[0]] if bypassing else names[node, 0]
            if _meets_no_data(node, inputs) and all(
                edge[0] in alone and edge not in outputs for edge in inputs
            ):
                alone.add(node)
            elif _is_linear(node, inputs) and all(n in alone or n in apart for n in bypassing):
                apart.add(node)
        if root[0] in reaches and root[0] not in alone and root[0] not in apart:
            raise InvalidArgument(
                f"The loss applies {reaches[root[0]]} to the samples outside the extended model, "
                "as a gradient penalty does, so backpack's quantities would lack that part. "
                "Compute it in the forward method of an extended module that returns one row per "
                "sample, or pass one loss per sample to eachgrad.per_sample."
            )


def _above(root: Edge, outputs: Collection[Edge]) -> list[Node]:
    """The nodes that are reached round the outputs, each after those that made its inputs."""
    below: dict[Node, list[Node]] = {}
    waiting = [root[0]]
    while waiting:
        if (node := waiting.pop()) not in below:
            edges = (edge for edge in node.next_functions if edge[0] is not None)
            below[node] = [edge[0] for edge in edges if edge not in outputs]
            waiting += below[node]
    return list(TopologicalSorter(below).static_order())


def _size(edge: Edge) -> int:
    return prod(nodes.metadata(edge).shape)


def _meets_no_data(node: Node, inputs: Sequence[Edge]) -> bool:
    """Data has no graph. It shows as an operand of a layer, or by the size of the result."""
    if not inputs:
        return True
    operation = nodes.operation(node)
    if operation.startswith(_LAYERS) and len(inputs) < max(len(node.next_functions), 2):
        return False
    return operation.startswith(_LAYERS) or _size((node, 0)) <= sum(map(_size, inputs))


def _is_linear(node: Node, inputs: Sequence[Edge]) -> bool:
    operation = nodes.operation(node)
    if operation in _SCALINGS:
        is_divisor = operation == "Div" and node.next_functions[0][0] is None
        return len(inputs) == 1 and not is_divisor and _size((node, 0)) == _size(inputs[0])
    return operation in _SUMS

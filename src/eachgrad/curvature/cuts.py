"""Cuts: places that all of a parameter's influence passes through, with nothing curved below.

There the parameter's Hessian is exactly ``Jᵀ H J``, with ``H`` the Hessian by the cut's values, so
its diagonal costs a pass per value of the cut, not per value of the parameter.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_

from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.walk import Graph

# Linear or piecewise linear in all their inputs together. Leaving one out only costs time.
_STRAIGHT = frozenset(
    """
    AccumulateGrad Alias AsStrided Clone Expand Flip Permute PixelShuffle PixelUnshuffle Repeat
    ReshapeAlias Roll Select Slice Split SplitWithSizes Squeeze T ToCopy Transpose Unbind Unfold
    UnsafeSplit UnsafeView Unsqueeze View Cat Stack Im2Col Col2Im
    Add Sub Rsub Neg Sum Mean Cumsum Embedding Gather Index IndexAdd IndexSelect MaskedFill Where
    Abs Amax Amin Clamp ClampMax ClampMin Hardtanh LeakyRelu Max Maximum Min Minimum NativeDropout
    Relu Threshold ConstantPadNd ReflectionPad1D ReflectionPad2D ReflectionPad3D ReplicationPad1D
    ReplicationPad2D ReplicationPad3D AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D
    AdaptiveMaxPool2D AdaptiveMaxPool3D MaxPool2DWithIndices MaxPool3DWithIndices
    UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleLinear1D UpsampleBilinear2D
    UpsampleBicubic2D UpsampleTrilinear3D
    """.split()  # noqa: SIM905
)
# The only two slots with a second derivative. The same slot twice means curved in that slot.
_CURVED_BETWEEN = (
    dict.fromkeys(["Mul", "Mm", "Bmm", "Mv", "Dot", "Convolution", "PreluKernel"], (0, 1))
    | dict.fromkeys(["Addmm", "Addmv", "Baddbmm", "Addcmul"], (1, 2))
    | dict.fromkeys(["NativeGroupNorm", "NativeLayerNorm", "NativeBatchNorm"], (0, 0))
    | {"Div": (1, 1)}
)


def find_cuts(graph: Graph, targets: Mapping[str, Edge]) -> dict[str, list[Edge]]:
    """The cuts of each parameter in the graph, from the loss downwards."""
    bits = {edge: 1 << index for index, edge in enumerate(targets.values())}
    below: dict[Node, int] = {}  # Sets of parameters, one bit each.
    curved: dict[Node, int] = {}  # Those in which the node's outputs have a second derivative.
    for node in reversed(graph.order):
        inputs = graph.inputs[node]
        by_slot = {slot: below[edge[0]] | bits.get(edge, 0) for slot, edge in inputs.items()}
        below[node] = reduce(or_, by_slot.values(), 0)
        curved[node] = reduce(or_, (curved[e[0]] for e in inputs.values()), _own(node, by_slot))
    gates = _nearest_gates(graph)
    return {
        name: [cut for cut in _above(edge, gates) if not curved[cut[0]] & bits[edge]][::-1]
        for name, edge in targets.items()
        if edge in gates
    }


def _own(node: Node, by_slot: Mapping[int, int]) -> int:
    inputs = (nodes.metadata(node.next_functions[slot]) for slot in by_slot)
    # Of a complex number, even `abs` is curved.
    operation = "" if any(meta.dtype.is_complex for meta in inputs) else nodes.operation(node)
    if operation in _STRAIGHT:
        return 0
    if operation not in _CURVED_BETWEEN:
        return reduce(or_, by_slot.values(), 0)
    first, second = _CURVED_BETWEEN[operation]
    if operation == "NativeBatchNorm" and not nodes.setting(node, "training"):
        second = 1
    return by_slot.get(first, 0) & by_slot.get(second, 0)


def _nearest_gates(graph: Graph) -> dict[Edge, Edge | None]:
    """Each edge's immediate dominator: the last edge on every path to it from the root."""
    gates: dict[Edge, Edge | None] = {graph.root: None}
    rank = {node: position for position, node in enumerate(graph.order)}

    def meet(first: Edge, second: Edge) -> Edge:
        while first != second:
            first, second = sorted((first, second), key=lambda edge: rank[edge[0]])
            second = gates[second] or graph.root
        return first

    for node in graph.order:
        gate = reduce(meet, graph.edges(node))
        for child in graph.inputs[node].values():
            gates[child] = meet(gates.get(child) or gate, gate)
    return gates


def _above(edge: Edge, gates: Mapping[Edge, Edge | None]) -> Iterator[Edge]:
    while (gate := gates[edge]) is not None:
        yield (edge := gate)

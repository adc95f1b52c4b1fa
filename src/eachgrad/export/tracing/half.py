"""Keeping a float16 program's statistics in float32.

float16 ends at 65504, so squares and sums overflow early; and it rounds 1e-8 to zero, so the
epsilon that guards a square root is lost. A *wide* stretch starts at a power, a reduction or such
a constant. It goes on through pointwise operations and views while all their tensors are wide, and
ends where it meets the float16 data again, as in ``x * rsqrt(mean(x²) + ε)``.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from eachgrad import internals

LARGEST = torch.finfo(torch.float16).max
_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny

_SQUARES = {"pow", "square"}
_REDUCTIONS = {
    *("sum", "mean", "prod", "var", "std", "var_mean", "std_mean"),
    *("norm", "linalg_norm", "linalg_vector_norm", "frobenius_norm"),
}
_PRODUCTS = {"matmul", "mm", "bmm", "linear", "einsum"}  # These sum squares, if given them.
_VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("t", "transpose", "permute", "numpy_T", "mT", "slice", "select", "contiguous", "detach"),
}
_OTHER_POINTWISE = {"rsub", "clip", "divide", "multiply", "subtract", "true_divide"}


def is_lost(number: float) -> bool:
    """Whether float16 would round the number to infinity, or keep few or none of its digits."""
    return math.isfinite(number) and number != 0 and not _SMALLEST_NORMAL <= abs(number) <= LARGEST


def widen_statistics(program: ExportedProgram) -> ExportedProgram:
    nodes = [node for module in _graphs(program) for node in module.graph.nodes]
    if not any(_is_half(node) and _starts_wide(node) for node in nodes):
        return program
    if any(
        isinstance(n.target, internals.OpOverload) and internals.schema(n.target).is_mutable
        for n in nodes
    ):
        program = program.run_decompositions({})  # This only makes in-place operations pure.
    for module in _graphs(program):
        _Widening(module.graph).run()
        module.recompile()
    return program


def _graphs(program: ExportedProgram) -> list[fx.GraphModule]:
    return [m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]


def _name(node: fx.Node) -> str:
    """The name of the node's ATen operation, without the underscore of an in-place one."""
    is_aten = isinstance(node.target, internals.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1].rstrip("_") if is_aten else ""


def _is_half(node: fx.Node) -> bool:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Tensor) and first.dtype == torch.float16


def _is_pointwise(node: fx.Node) -> bool:
    name = _name(node)
    packet = getattr(torch.ops.aten, name, None) if name else None
    if packet is None:
        return False
    tagged = any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())
    return tagged or name in _OTHER_POINTWISE


def _is_square(node: fx.Node) -> bool:
    return _name(node) in _SQUARES or (_name(node) == "mul" and node.args[0] is node.args[1])


def _is_wide_scalar(argument: Any) -> bool:
    if isinstance(argument, fx.Node):
        value = argument.meta.get("val")
        return isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.float32
    return isinstance(argument, float | int) and is_lost(argument)


def _starts_wide(node: fx.Node) -> bool:
    if node.kwargs.get("dtype") is not None:
        return False
    if _is_square(node) or _name(node) in _REDUCTIONS:
        return True
    return _is_pointwise(node) and any(map(_is_wide_scalar, (*node.args, *node.kwargs.values())))


class _Widening:
    """Gives each wide node a float32 twin. The node itself becomes a cast of its twin."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._twins: dict[fx.Node, fx.Node] = {}
        self._squares: set[fx.Node] = set()

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if node.op == "call_function" and _is_half(node):
                self._visit(node)
        self._graph.eliminate_dead_code()

    def _visit(self, node: fx.Node) -> None:
        halves = [source for source in node.all_input_nodes if _is_half(source)]
        wide = [source for source in halves if source in self._twins]
        squared = any(source in self._squares for source in wide)
        if _starts_wide(node) or (squared and _name(node) in _PRODUCTS):
            goes_on = True
        elif wide and (_name(node) in _VIEWS or node.target is operator.getitem):
            goes_on = node.args[0] in self._twins  # Other arguments only lend their shapes.
        elif wide and _is_pointwise(node):
            goes_on = wide == halves
        else:
            return

        with self._graph.inserting_before(node):
            twin = self._graph.node_copy(node, self._widened)
        if goes_on:
            self._twins[node] = twin
            if _is_square(node) or (squared and _name(node) not in _PRODUCTS):
                self._squares.add(node)
        if isinstance(node.meta["val"], Tensor):
            node.target, node.args = torch.ops.aten._to_copy.default, (twin,)
            node.kwargs = {"dtype": torch.float16}

    def _widened(self, source: fx.Node) -> fx.Node:
        if source in self._twins or not _is_half(source):
            return self._twins.get(source, source)
        to_copy = torch.ops.aten._to_copy.default
        cast = self._graph.call_function(to_copy, (source,), {"dtype": torch.float32})
        cast.meta = dict(source.meta)  # The exporter works types and shapes out afresh.
        return cast

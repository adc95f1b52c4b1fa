"""A backward pass that shows some nodes their gradients, and computes nothing below them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Grads, Node
from eachgrad.graph.walk import Graph

Visitor = Callable[[Node, Grads], Grads | None]
"""It may return other gradients, for the node to run with."""


def nodes_that_run(graph: Graph, visited: Collection[Node]) -> set[Node]:
    """The nodes that have one of ``visited`` below them."""
    return _reach(graph, visited)[0]


def _reach(graph: Graph, visited: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that run, and those that only receive their gradients."""
    wanted = set(visited)
    while True:
        running: set[Node] = set()
        for node in reversed(graph.order):
            for child, _ in graph.inputs[node].values():
                if child in running or child in wanted:
                    running.add(node)
                    break
        # Autograd fails an assertion if it is asked for the gradient of a view that was changed in
        # place, and not for that of its base.
        changes = (graph.inputs[node] for node in running if nodes.operation(node) == "CopySlices")
        bases = {inputs[0][0] for inputs in changes if 0 in inputs} - running
        if bases <= wanted:
            return running, wanted - running
        wanted |= bases


def visit_gradients(
    cotangent: Tensor,
    graph: Graph,
    visited: Collection[Node],
    visit: Visitor,
    *,
    retain_graph: bool,
) -> None:
    """Call ``visit(node, gradients of its outputs)`` for each of ``visited``, in one pass.

    Asking autograd only for the lowest nodes' gradients makes it skip every weight gradient.
    """
    running, lowest = _reach(graph, visited)
    edges = [edge for node in lowest for edge in graph.edges(node)]
    if not edges:
        return
    with ExitStack() as hooks:
        for node in running.intersection(visited):
            hooks.enter_context(node.register_prehook(partial(visit, node)))
        grads = torch.autograd.grad(
            nodes.gradient_edges([graph.root]),
            nodes.gradient_edges(edges),
            [cotangent],
            retain_graph,
            allow_unused=True,
        )
    arrived = dict(zip(edges, grads, strict=True))
    with torch.no_grad():
        for node in filter(lowest.__contains__, visited):
            visit(node, [arrived.get((node, k)) for k in range(nodes.output_count(node))])


@contextmanager
def explaining_autograd_errors() -> Iterator[None]:
    """Give autograd's errors about freed or changed tensors a remedy that applies here."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, EachgradError):
            raise
        if "a second time" in str(error):
            raise EachgradError(
                "The autograd graph behind the losses has been freed by an earlier backward pass. "
                "Give that pass retain_graph=True, or run the forward pass again."
            ) from error
        if "modified by an inplace operation" in str(error):
            raise EachgradError(
                "A tensor that the gradients depend on has changed in place since the forward "
                "pass. Read the gradients before the optimiser's step, or run the forward pass "
                f"again. Autograd says: {error}"
            ) from error
        raise

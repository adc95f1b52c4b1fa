"""Refusing gradient hooks that change a gradient. Hooks that only look are left alone.

A hook is not in the graph: it may mix samples, or act on a weight gradient that is never formed.
Autograd does not list a tensor's hooks, so they are caught by their effect.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Grads, Node
from eachgrad.graph.walk import Graph


class _Watermark(threading.local):
    """How many hooks and nodes had been made when this thread last finished a pass.

    A graph that is newer than that has no hooks unless the count has moved, which spares the usual
    training step the cost of looking.
    """

    hooks = -1
    sequence_number = 0


_watermark = _Watermark()


def may_have_hooks(graph: Graph) -> bool:
    if RemovableHandle.next_id != _watermark.hooks:
        return True
    # Each thread numbers its nodes from zero. Leaves outlive graphs, and have no number.
    recent = range(_watermark.sequence_number, nodes.next_sequence_number())
    inner = (node for node in graph.order if nodes.operation(node) != "AccumulateGrad")
    return any(nodes.sequence_number(node) not in recent for node in inner)


def note_finished_pass() -> None:
    _watermark.hooks = RemovableHandle.next_id
    _watermark.sequence_number = nodes.next_sequence_number()


def _refuse(place: str) -> NoReturn:
    raise EachgradError(
        f"A gradient hook changes the gradient of {place}. A hook sees the whole batch's gradient, "
        "so eachgrad cannot tell what it does to one sample's. Remove the hook, or write it as a "
        "torch.autograd.Function."
    )


def _place(node: Node) -> str:
    return f"the tensor whose grad_fn is {nodes.name(node)}"


def check_parameter_hooks(parameters: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        if nodes.has_tensor_hooks(parameter):
            _check_unreached(nodes.edge_of(parameter), f"'{name}'")


def _check_unreached(edge: Edge, place: str) -> None:
    """The pass stops above this edge, so show its hooks a zero gradient and see what comes back."""
    zeros, edges = nodes.zeros(edge), nodes.gradient_edges([edge])
    (returned,) = torch.autograd.grad(edges, edges, [zeros], retain_graph=True)
    if internals.version(zeros) or not (returned is zeros or returned.is_set_to(zeros)):
        _refuse(place)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    first, second = nodes.dense(first), nodes.dense(second)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _node_hooks(node: Node) -> Iterator[dict[int, Callable[..., Any]]]:
    """The node's pre-hooks, then its post-hooks: a new handle leads to the existing ones."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            hooks = handle.hooks_dict_ref()
        yield hooks


def _watched(node: Node, hook: Callable[..., Any], grads: Grads, *others: Any) -> None:
    returned = hook(grads, *others)
    if returned is not None and not all(map(_same, grads, returned)):
        _refuse(_place(node))


@contextmanager
def watching(
    graph: Graph,
    root_grad: Tensor,
    running: Collection[Node],
    sites: Collection[Node],
    shared: Collection[Node],
    ours: Collection[int] = (),
) -> Iterator[Callable[[Node, Grads], None]]:
    """Check each gradient of a pass on arrival. Yields that check, for nodes that do not run.

    A gradient that no hook has touched arrives as the very tensor that was sent, so no value is
    read. For that, one that has several parts is added up here. ``ours`` are hooks to pass over.
    """
    sent = {graph.root: (root_grad, internals.version(root_grad))}
    uses = Counter(edge for node in running for edge in graph.inputs[node].values())

    has_strangers = graph.has_empty  # Their zeros make autograd add into a tensor of its own.

    def send(node: Node, grads: Grads, _: Grads) -> Grads:
        onward = list(grads)
        for slot, edge in graph.inputs[node].items():
            if (grad := grads[slot]) is None or edge[0] in shared:
                continue
            if edge in sent and has_strangers:
                grad = sent[edge][0] + grad
            elif edge in sent:
                grad, onward[slot] = sent[edge][0].add_(grad), None
            elif uses[edge] > 1 and not has_strangers:
                grad = onward[slot] = nodes.dense(grad).clone()
            sent[edge] = grad, internals.version(grad)
        return tuple(onward)

    def receive(node: Node, grads: Grads) -> None:
        for edge in graph.edges(node):
            if edge in sent:
                grad, version = sent.pop(edge)
                if internals.version(grad) != version or not _same(grad, grads[edge[1]]):
                    _refuse(_place(node))

    with ExitStack() as undo:
        for node in graph.order:
            if not node.next_functions:
                continue  # A leaf: its tensor's hooks are visible, and its own never run here.
            for hooks in _node_hooks(node):
                theirs = {key: hook for key, hook in hooks.items() if key not in ours}
                if theirs and (node in sites or node in shared):
                    raise EachgradError(
                        f"{nodes.name(node)} has a hook, and eachgrad replaces that node's weight "
                        "gradient. Remove the hook, or register it on the node's output tensor."
                    )
                undo.callback(hooks.update, theirs)
                hooks.update({key: partial(_watched, node, hook) for key, hook in theirs.items()})
            if node in shared:
                for edge in graph.edges(node):
                    _check_unreached(edge, _place(node))
            elif node in running:
                undo.enter_context(node.register_prehook(partial(receive, node)))
                undo.enter_context(node.register_hook(partial(send, node)))
        yield receive

"""Several cotangents through one pass, for graphs so small that a pass is mostly overhead."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

from eachgrad.curvature.half import has_float16
from eachgrad.curvature.pullback import for_each_row
from eachgrad.curvature.stacks import Stack
from eachgrad.forms import Form, base
from eachgrad.gradients.backward import Pass
from eachgrad.gradients.plan import Plan
from eachgrad.gradients.result import source_of
from eachgrad.graph import hooks, nodes
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.passes import visit_gradients
from eachgrad.kernels.devices import chunk_values

Gradients: TypeAlias = Mapping[Edge, Tensor]

_USUALLY_SAVED = ("self", "other", "input", "result", "mat1", "mat2", "query")


def columns_per_pass(plan: Plan) -> int:
    """As many as keep the gradients of a pass within one chunk."""
    graph, layouts = plan.graph, plan.ownership.layouts
    if (
        plan.pulled  # The generic path forms dense gradients, which leave nothing to share.
        or not plan.sites
        or any("Rnn" in nodes.operation(node) for node in plan.sites)  # vmap would loop, and warn.
        or any(layout.owners is not None for layout in layouts.values())
        or has_float16(graph)  # Each column needs a scale of its own.
        or any(nodes.is_custom(node) or _is_checkpointed(node) for node in graph.order)
    ):
        return 1
    room = chunk_values(base.CHUNK_VALUES, plan.root.device)
    return max(room // sum(prod(graph.shapes[edge]) for edge in layouts), 1)


def stacks_of(plan: Plan, cotangents: Tensor) -> dict[str, Stack] | None:
    """Each parameter's gradients for [columns, *shape], or None if a rule cannot be batched."""
    arrived = _at_sites(plan, cotangents)
    forms: dict[str, Form] = {}
    held: dict[int, Tensor] = {}

    def tensors_of_forms(*grads: Tensor) -> tuple[Tensor, ...]:
        given = _KnownGradients(plan, dict(zip(arrived, grads, strict=True)))
        forms.update(source_of(given.gradients()).forms)
        held.update((id(tensor), tensor) for form in forms.values() for tensor in form.tensors())
        return tuple(held.values())

    try:
        results = torch.vmap(tensors_of_forms)(*arrived.values())
    except (RuntimeError, ValueError):
        return None  # A real fault will raise again.
    stacked = dict(zip(held, results, strict=True))
    return {name: Stack.of(form.map(lambda t: stacked[id(t)])) for name, form in forms.items()}


class _KnownGradients(Pass):
    """The rules of a pass whose gradients are known."""

    def __init__(self, plan: Plan, arrived: Gradients) -> None:
        self._arrived = arrived
        super().__init__(plan, plan.root, retain_graph=True)

    def run(self, *_: Any, **__: Any) -> None:
        for node in self.plan.sites:
            self.visit_site(node, _at(node, self._arrived))


def _at(node: Node, grads: Gradients) -> list[Tensor | None]:
    return [grads.get((node, output)) for output in range(nodes.output_count(node))]


def _at_sites(plan: Plan, cotangents: Tensor) -> Gradients:
    """Each node is called on the stack just before an ordinary pass reaches it.

    It then skips the weight gradients, as that pass does, and no user's hook sees a stack.
    """
    graph, waiting, found = plan.graph, {plan.graph.root: cotangents}, dict[Edge, Tensor]()
    shared = plan.ownership.shared
    carrier = cotangents.sum(0) * torch.finfo(cotangents.dtype).max ** 0.25  # Clipping would bite.

    def visit(node: Node, carried: Sequence[Tensor | None]) -> None:
        if check is not None:
            check(node, carried)
        own = {edge: waiting.pop(edge) for edge in graph.edges(node) if edge in waiting}
        if node in plan.sites:
            found.update(own)
        below = {k: e for k, e in graph.inputs[node].items() if e[0] not in shared}

        def product(*grads: Tensor) -> list[Tensor]:
            results = node(*_at(node, dict(zip(own, grads, strict=True))))
            results = results if isinstance(results, tuple) else (results,)
            return [_fitted(results[slot], edge) for slot, edge in below.items()]

        if own and below:
            stacks = for_each_row(product, list(own.values()))
            for edge, stack in zip(below.values(), stacks, strict=True):
                waiting[edge] = waiting[edge] + stack if edge in waiting else stack

    watch = hooks.watching(graph, carrier, plan.running, plan.sites, shared)
    with watch if plan.may_have_hooks else nullcontext() as check:
        visit_gradients(carrier, graph, plan.running | set(plan.sites), visit, retain_graph=True)
    hooks.note_finished_pass()
    return found


def _fitted(grad: Tensor | None, edge: Edge) -> Tensor:
    """What autograd does to a node's result."""
    if grad is None:
        return nodes.zeros(edge)
    like = nodes.metadata(edge)
    if list(grad.shape) != list(like.shape):
        grad = grad.sum_to_size(like.shape)
    is_alike = (grad.device, grad.dtype) == (like.device, like.dtype)
    return grad if is_alike else grad.to(like.device, like.dtype)


def _is_checkpointed(node: Node) -> bool:
    """Calling such a node would compute its whole region again."""
    saved = (name for name in _USUALLY_SAVED if nodes.saves_tensor(node, name))
    return any(nodes.is_packed(node, name) for name in saved)

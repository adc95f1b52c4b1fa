"""The Jacobian of a point in the graph by the parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.curvature.double_backward import NoSecondDerivative, differentiated, recorded_backward
from eachgrad.curvature.point import Point
from eachgrad.curvature.pullback import conformed, pulled_back
from eachgrad.curvature.stacks import Stack
from eachgrad.curvature.together import columns_per_pass, stacks_of
from eachgrad.curvature.trials import noise
from eachgrad.gradients import PerSampleGradients
from eachgrad.gradients.backward import Pass
from eachgrad.gradients.plan import Plan
from eachgrad.gradients.result import exact_arithmetic, source_of
from eachgrad.graph import hooks, nodes
from eachgrad.graph.nodes import Edge
from eachgrad.graph.walk import Graph

Pieces: TypeAlias = Iterator[tuple[str, slice, Stack]]
"""Each parameter's per-sample gradients, whole or for one run of samples after another."""


class Jacobian:
    """Every method keeps the graph. Call them under ``exact_arithmetic``."""

    def __init__(self, point: Point, parameters: Mapping[str, Tensor]) -> None:
        self.point = point
        self.parameters = dict(parameters)
        like = point.zeros()
        self.device = like.device
        self._hooks_are_checked = False
        with exact_arithmetic(self.device):
            self.plan = Plan(like, parameters, (point.edge, point.layout))

    def per_sample(self, cotangent: Tensor) -> PerSampleGradients:
        """``J[n]ᵀ cotangent[n]`` for each sample."""
        cotangent = conformed(cotangent, self.point.edge)
        return Pass(self.plan, cotangent, retain_graph=True).gradients()

    def pieces(self, cotangent: Tensor) -> Pieces:
        pieces = source_of(self.per_sample(cotangent)).pieces()
        return ((name, samples, Stack(form)) for name, samples, form in pieces)

    def passes(
        self, stacks: Iterable[Tensor], rows: slice | Tensor = slice(None)
    ) -> Iterator[tuple[int, Pieces]]:
        """For cotangents stacked as [columns, ...]: how many each pass takes, and its gradients."""
        for stack in stacks:
            while len(stack):
                run = stack[: self._most_columns if len(stack) > 1 else 1]
                if (pieces := self._together(run, rows) if len(run) > 1 else None) is None:
                    run, pieces = run[:1], self._alone(run[0], rows)
                yield len(run), pieces
                stack = stack[len(run) :]

    @cached_property
    def _most_columns(self) -> int:
        return columns_per_pass(self.plan)

    def _together(self, cotangents: Tensor, rows: slice | Tensor) -> Pieces | None:
        conforming = cotangents.to(self.plan.root).reshape(-1, *self.point.shape)
        if (stacks := stacks_of(self.plan, conforming)) is None:
            self._most_columns = 1
            return None
        if not isinstance(rows, slice):
            stacks = {name: stack.select(rows) for name, stack in stacks.items()}
        return ((name, slice(None), stack) for name, stack in stacks.items())

    def _alone(self, cotangent: Tensor, rows: slice | Tensor) -> Pieces:
        if isinstance(rows, slice):
            return self.pieces(cotangent)
        forms = source_of(self.per_sample(cotangent)).whole_forms()
        return ((name, slice(None), Stack(form.select(rows))) for name, form in forms)

    def backward(self, cotangent: Tensor) -> list[Tensor]:
        """``Jᵀ cotangent``, in the parameters' order."""
        return pulled_back([self.point.edge], [cotangent], list(self.plan.targets.values()))

    def check_hooks(self) -> None:
        """Refuse hooks that change a gradient. ``per_sample`` does, but autograd obeys them."""
        plan, zeros = self.plan, self.point.zeros()
        if self._hooks_are_checked or not plan.may_have_hooks:
            return
        trial = (noise(zeros) - 0.5) * torch.finfo(zeros.dtype).max ** 0.25  # Clipping would bite.
        with hooks.watching(plan.graph, trial, plan.graph.outputs, (), plan.ownership.shared):
            self.backward(trial)
        self._hooks_are_checked = True
        hooks.note_finished_pass()

    @cached_property
    def forward(self) -> Callable[[Sequence[Tensor]], Tensor] | None:
        """The map from directions to ``J direction``, or None if autograd cannot give it."""
        self.check_hooks()
        try:
            return forward_product(self.plan.graph, list(self.plan.targets.values()))
        except NoSecondDerivative:
            return None


def forward_product(graph: Graph, targets: Sequence[Edge]) -> Callable[[Sequence[Tensor]], Tensor]:
    """``Jᵀ w`` is linear in ``w``, so its own backward pass is the product with ``J``."""
    dummy = (noise(nodes.zeros(graph.root)) - 0.5).requires_grad_()
    grads = recorded_backward(graph, dummy, targets, linear=True)

    def product(directions: Sequence[Tensor]) -> Tensor:
        return differentiated(grads, directions, [nodes.edge_of(dummy)])[0]

    # One trial finds missing derivatives, and backward functions that step outside autograd.
    trial = [grad.detach() for grad in grads]
    image = product(trial)
    if any(map(nodes.is_custom, graph.order)):
        # On the host, since MPS has no float64.
        found = (image.cpu().double() * dummy.detach().cpu()).sum()
        expected = sum(grad.cpu().double().square().sum() for grad in trial)
        if (found - expected).abs() > torch.finfo(dummy.dtype).eps ** 0.5 * expected:
            raise NoSecondDerivative(
                "A custom Function's backward is partly hidden from autograd, so it cannot be "
                "differentiated. Write it with differentiable operations."
            )
    return product

"""The Hessian of the summed losses by the parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from math import prod

import torch
from torch import Tensor

from eachgrad.arguments import count
from eachgrad.curvature.columns import Signs
from eachgrad.curvature.cuts import find_cuts
from eachgrad.curvature.double_backward import (
    check_twice_differentiable,
    differentiated,
    recorded_backward,
)
from eachgrad.curvature.half import loss_scale
from eachgrad.curvature.jacobian import Jacobian
from eachgrad.curvature.matrix import SymmetricMatrix
from eachgrad.curvature.memory import zeros_for
from eachgrad.curvature.point import Point
from eachgrad.curvature.sums import Squares, shown
from eachgrad.curvature.trials import keeps_apart
from eachgrad.errors import InvalidArgument
from eachgrad.forms.base import chunks
from eachgrad.gradients import arguments
from eachgrad.gradients.arguments import Parameters
from eachgrad.gradients.result import exact_arithmetic
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge
from eachgrad.graph.walk import Graph
from eachgrad.precision import widened

_PASSES_PER_VALUE_OF_A_CUT = 2


class Hessian(SymmetricMatrix):
    """The second derivatives of ``losses.sum()``, as ``hessian`` returns them.

    It keeps the losses' graph alive. Results are in float32 or wider.
    """

    def __init__(
        self,
        loss: Edge,
        weights: Tensor,
        samples: Point,
        parameters: Mapping[str, Tensor],
        progress: bool = False,
    ) -> None:
        """For ``⟨weights, loss⟩``. The point ``samples``, at or below it, says who is who."""
        self._loss, self._samples, self._progress = loss, samples, progress
        self._targets = {name: nodes.edge_of(tensor) for name, tensor in parameters.items()}
        self._graph = Graph(loss, self._targets.values())
        super().__init__(parameters, self._graph, weights.device)
        check_twice_differentiable(self._graph)
        with exact_arithmetic(self._device):
            jacobian = Jacobian(samples, parameters)
            jacobian.check_hooks()
            self._scale = loss_scale(self._graph, weights, list(self._targets.values()))
            self._weights = (weights * self._scale).requires_grad_()
        self._layouts = jacobian.plan.ownership.layouts

    def diagonal(self, per_sample: bool = False) -> dict[str, Tensor]:
        """Return the exact diagonal in each parameter's shape, or each loss's own: [N, *shape].

        A piecewise linear model takes three passes per output of a sample. Smooth activations,
        normalisation and attention raise that to the width of each layer below them, or to the
        number of its parameters if that is less.
        """
        with exact_arithmetic(self._device):
            squares = Squares(self._parameters, self._samples.count, per_sample)
            cuts, others = self._routes(self._samples.count if per_sample else 1)
            for cut, names in cuts.items():
                jacobian = Jacobian(cut, {name: self._parameters[name] for name in names})
                for sign, column in signed_columns(self, cut):
                    squares.add(jacobian.pieces(column), sign)
            if others and not per_sample:
                grads = dict(zip(self._targets, self._grads, strict=True))
                for name in others:
                    self._by_coordinates(name, grads[name], squares.totals[name])
            elif others:
                for sample, own in enumerate(self._grads_by_sample(others)):
                    for name, grad in zip(others, own, strict=True):
                        self._by_coordinates(name, grad, squares.totals[name][sample])
        return squares.totals

    def hutchinson(
        self, probes: int = 100, *, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """Return an unbiased estimate of the diagonal: the mean of ``z * (H z)`` for random signs.

        Each probe is one product. An entry's variance is the sum of the other squared entries in
        its row, over ``probes``. The sum of the result estimates the trace.
        """
        probes, totals = count("probes", probes), zeros_for(self._parameters)
        draws = Signs(generator).draws(
            next(iter(totals.values())).new_empty(sum(self._sizes)), probes
        )
        for signs in shown(chain.from_iterable(draws), probes, "Hutchinson", self._progress):
            parts = signs.split(self._sizes)
            for total, part, product in zip(
                totals.values(), parts, self._matvec(parts), strict=True
            ):
                total.addcmul_(part.to(total).view_as(total), product, value=1 / probes)
        return totals

    @cached_property
    def _grads(self) -> list[Tensor]:
        return recorded_backward(self._graph, self._weights, list(self._targets.values()))

    def _product(self, directions: Sequence[Tensor]) -> Sequence[Tensor]:
        products = differentiated(self._grads, directions, list(self._targets.values()))
        return list(map(self._unscaled, products))

    def _unscaled(self, values: Tensor) -> Tensor:
        return values if self._scale == 1 else widened(values) / self._scale

    def _gradient_at(self, edge: Edge) -> Tensor:
        return recorded_backward(Graph(self._loss, [edge]), self._weights, [edge])[0]

    def _routes(self, passes_per_coordinate: int) -> tuple[dict[Point, list[str]], list[str]]:
        """The parameters by their cheapest cut, and those that go one coordinate at a time."""
        regular = {edge: layout for edge, layout in self._layouts.items() if layout.owners is None}
        by_edge: dict[Edge | None, list[str]] = defaultdict(list)
        for name, edges in find_cuts(self._graph, self._targets).items():
            usable = (edge for edge in edges if edge in regular and _is_real(edge))
            narrowest = min(usable, key=lambda e: prod(self._graph.shapes[e]), default=None)
            by_edge[narrowest].append(name)
        cuts, others = {}, []
        for edge, names in by_edge.items():
            cut = None if edge is None else Point(edge, regular[edge], None)
            passes = passes_per_coordinate * sum(self._parameters[name].numel() for name in names)
            if cut and _PASSES_PER_VALUE_OF_A_CUT * cut.width < passes and self._separates(cut):
                cuts[cut] = names
            else:
                others += names
        return cuts, others

    def _separates(self, cut: Point) -> bool:
        """Ownership follows first derivatives, which may vanish where the second ones do not."""
        like = cut.zeros()
        return keeps_apart(product_at(self, cut.edge), cut.owners(like.device), like)

    def _grads_by_sample(self, names: Sequence[str]) -> Iterator[list[Tensor]]:
        samples, targets = self._samples, [self._targets[name] for name in names]
        graph, arriving = Graph(samples.edge, targets), self._gradient_at(samples.edge)
        for sample in range(samples.count):
            with torch.enable_grad():
                own = samples.layout.only(arriving, sample)
            yield recorded_backward(graph, own, targets)

    def _by_coordinates(self, name: str, grad: Tensor, total: Tensor) -> None:
        """One product per value of the parameter, several at a time in a small graph."""
        size, flat = total.numel(), total.view(-1)
        runs = list(chunks(size, sum(map(prod, self._graph.shapes.values())), grad.device))
        for run in shown(runs, len(runs), name, self._progress):
            units = grad.new_zeros(run.stop - run.start, size)
            units.diagonal(run.start).fill_(1)
            (rows,) = differentiated([grad], [units], [self._targets[name]], batched=True)
            flat[run] = self._unscaled(rows.reshape(units.shape).diagonal(run.start))


def product_at(matrix: Hessian, edge: Edge) -> Callable[[Tensor], Tensor]:
    """The product with the Hessian by the values at ``edge``."""
    grad = matrix._gradient_at(edge)
    return lambda vector: matrix._unscaled(differentiated([grad], [vector], [edge])[0])


def signed_columns(matrix: Hessian, cut: Point) -> Iterator[tuple[int, Tensor]]:
    """Columns ``c`` with ``H = Σ sign c cᵀ`` at the cut, without ever holding ``H``.

    ``H`` is the sum of ``e (H e)ᵀ`` over unit vectors, and each such product, made symmetric,
    is a difference of two squares.
    """
    product, like = product_at(matrix, cut.edge), widened(cut.zeros())
    for index in shown(range(cut.width), cut.width, "Hessian", matrix._progress):
        unit = cut.unit(index, like)
        rows = cut.rows(widened(product(unit)))
        length = rows.abs().amax(1, keepdim=True)
        direction = torch.where(length == 0, 0, rows / length)
        for sign in (1, -1):
            column = (cut.rows(unit) + sign * direction) * (length.sqrt() / 2)
            if column.any():
                yield sign, cut.from_rows(column)


def _is_real(edge: Edge) -> bool:
    return bool(nodes.metadata(edge).dtype.is_floating_point)


def hessian(losses: Tensor, model: Parameters, *, progress: bool = False) -> Hessian:
    """Return the Hessian of ``losses.sum()``. Nothing is written to ``.grad``; the graph is kept.

    Args:
        losses: one loss per sample, of shape [N], with its autograd graph.
        model: a module, or a ``{name: tensor}`` mapping.
        progress: show bars during ``diagonal`` and ``hutchinson``.

    >>> w = torch.tensor([1.0, -1.0], requires_grad=True)
    >>> hessian((torch.eye(2) @ w) ** 3, {"w": w}).diagonal()
    {'w': tensor([ 6., -6.])}
    """
    arguments.check_losses(losses)
    if not len(losses):
        raise InvalidArgument("losses is empty. Pass the losses of at least one sample.")
    parameters, samples = arguments.trainable_parameters(model), Point.of(losses)
    return Hessian(samples.edge, torch.ones_like(losses), samples, parameters, progress)

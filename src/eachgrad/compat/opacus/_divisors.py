"""A mean cross-entropy divides by the weight of all the batch's labels.

With ignored labels or class weights, one record then rescales the gradients of all the others.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.graph.derive import Step, derive
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node, Shape

_MEAN = 1  # at::Reduction::Mean


class Rows(NamedTuple):
    """The model's outputs, each with the dimension on which it has one row for each record."""

    dims: Mapping[Edge, int]
    records: int

    def reached_by(self, edge: Edge, grad: Tensor) -> set[int]:
        """The records to whose rows a gradient at ``edge`` flows. The graph is kept."""
        start, ends = nodes.gradient_edges([edge]), nodes.gradient_edges(list(self.dims))
        grads = torch.autograd.grad(start, ends, [grad], retain_graph=True, allow_unused=True)
        reached: set[int] = set()
        for rows, dim in zip(grads, self.dims.values(), strict=True):
            if rows is not None:
                touched = rows.movedim(dim, 0).reshape(self.records, -1).any(1)
                reached.update(touched.nonzero()[:, 0].tolist())
        return reached

    def follow_from(self, edge: Edge, layout: Layout) -> bool:
        """Whether shapes alone prove that ``layout`` at ``edge`` leads each record to its rows."""
        pending, seen = [(edge, layout)], set()
        while pending:
            edge, layout = pending.pop()
            if edge in self.dims:
                if layout != Layout.along(_shape(edge), self.dims[edge], self.records):
                    return False
            elif (edge, layout) not in seen:
                seen.add((edge, layout))
                node, output = edge
                for slot, child in enumerate(node.next_functions):
                    if child[0] is not None:
                        below = derive(
                            Step(node, output, layout, _shape(edge), slot, _shape(child))
                        )
                        if not isinstance(below, Layout):
                            return False
                        pending.append((child, below))
        return True


def is_mean_cross_entropy(node: Node) -> bool:
    is_loss = nodes.operation(node) in ("NllLoss", "NllLoss2D")
    return is_loss and nodes.setting(node, "reduction") == _MEAN


def has_class_weights(node: Node) -> bool:
    return is_mean_cross_entropy(node) and nodes.Saved().read(node, "weight") is not None


class Labels:
    """What a mean cross-entropy's node saved."""

    def __init__(self, node: Node) -> None:
        saved = nodes.Saved()
        self._node = node
        self._labels: Tensor = saved.read(node, "target")
        self._class_weights: Tensor | None = saved.read(node, "weight")
        self._total = saved.read(node, "total_weight")
        self._counted = self._labels != nodes.setting(node, "ignore_index")

    def divide_among(self, records: int) -> bool:
        return self._labels.numel() % records == 0

    def are_even(self, records: int) -> bool:
        """Whether all records' labels weigh the same, so that the mean is a plain one."""
        if not self.divide_among(records):
            return False
        if self._are_plain():
            return True
        weights = self._counted.double()
        if self._class_weights is not None:
            weights *= self._class_weights[self._labels * self._counted.long()]
        totals = (_by_record(weights, layout).sum((0, 2)) for layout in self._layouts(records))
        return any(total.allclose(total[0], rtol=1e-9, atol=0) for total in totals)

    def is_undone_by(self, grad: Tensor, records: int) -> bool:
        """Whether the loss was multiplied by the total again, to give a sum or a plain mean."""
        labels, divisor = self._labels.numel(), float(self._total / grad)
        plain = [1, records, *([labels, labels / records] if self.divide_among(records) else [])]
        return any(math.isclose(divisor, size, rel_tol=1e-5) for size in plain)

    def own_factors(self, rows: Rows) -> Tensor | None:
        """For each label, what puts its record's number of labels in place of the batch's total."""
        if self._are_plain():
            return None
        counted = _by_record(self._counted, self._layout(rows))
        counts = counted.sum((0, 2), keepdim=True).clamp(min=1)
        factors: Tensor = self._total / (rows.records * counts)
        return factors.expand(counted.shape).reshape(self._labels.shape)

    def _are_plain(self) -> bool:
        return self._class_weights is None and bool(self._counted.all())

    def _layouts(self, records: int) -> list[Layout]:
        """The labels are batch-first or sequence-first."""
        return [Layout(self._labels.numel() // records, records), Layout(1, records)]

    def _layout(self, rows: Rows) -> Layout:
        if rows.records == 1:
            return Layout(1, 1)
        node, shape = self._node, tuple(self._labels.shape)
        edge = node.next_functions[0]
        derived = {
            layout: derive(Step(node, 0, layout, shape, 0, _shape(edge)))
            for layout in self._layouts(rows.records)
        }
        candidates = {key: below for key, below in derived.items() if isinstance(below, Layout)}
        for layout, below in candidates.items():
            if rows.follow_from(edge, below):
                return layout
        grad = nodes.call(node, [torch.ones_like(self._total)])[0]
        assert grad is not None
        for layout, below in candidates.items():  # Slow: a short pass for each record.
            if all(rows.reached_by(edge, below.only(grad, n)) <= {n} for n in range(rows.records)):
                return layout
        raise _unsplittable()


def own_divisors(head: Collection[Node], rows: Rows, mean: bool) -> list[tuple[Node, Tensor]]:
    """Factors for the gradients that leave some nodes of a loss that the model computed.

    With them, each record's cross-entropy is divided by its own number of labels.
    """
    found = []
    for node in filter(is_mean_cross_entropy, head):
        if not mean:
            raise EachgradError(
                'The model\'s own loss is a mean, not a sum. Use loss_reduction="mean".'
            )
        labels = Labels(node)
        if not labels.divide_among(rows.records):
            raise _unsplittable()
        factors = labels.own_factors(rows)
        if factors is not None:
            found.append((node, factors.unsqueeze(min(factors.ndim, 1))))
            for term in _smoothing_of(node, head):
                found.append((term, factors.reshape(_shape(term.next_functions[0]))))
    return found


def _smoothing_of(loss: Node, head: Collection[Node]) -> list[Node]:
    """``label_smoothing`` adds a sum over the labels, and divides it by the same total."""
    sums = [
        _below(node.next_functions[1][0], "Mul", "Div")
        for node in head
        if nodes.operation(node) == "Add"
        and len(node.next_functions) == 2
        and _below(node.next_functions[0][0], "Mul") is loss
    ]
    return [node for node in sums if _below(node, "Sum", "MaskedFill", "Neg") is not None]


def _below(node: Node, *operations: str) -> Node:
    """The first input of a chain of these operations, or None if ``node`` starts no such chain."""
    for operation in operations:
        if node is None or nodes.operation(node) != operation:
            return None
        node = node.next_functions[0][0]
    return node


def _by_record(values: Tensor, layout: Layout) -> Tensor:
    return values.reshape(-1, layout.period, layout.block)


def _shape(edge: Edge) -> Shape:
    return tuple(nodes.metadata(edge).shape)


def _unsplittable() -> EachgradError:
    return EachgradError(
        "The model's own loss is a mean over labels that do not divide among the records. Give "
        "it labels with a row for each record, or compute each record's loss from the outputs."
    )

"""Catching the loss's gradient at the model's outputs, and turning it into per-sample losses.

The user's ``loss.backward()`` stops at the outputs. The pass through the model waits for
``optimizer.step()``, where it gives per-sample gradients and no summed one.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eachgrad.compat.opacus._probe import Call
from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.precision import widened

_MEAN = 1  # at::Reduction::Mean


class ForwardPass:
    """The outputs of one call of the model, with their graph, and what backward has sent them."""

    def __init__(self, call: Call, outputs: list[Tensor], batch_dim: int) -> None:
        self.call: Call | None = call
        self.outputs = outputs
        self.cotangents: dict[int, Tensor] = {}
        self._batch_dim = batch_dim

    def receive(self, grads: Sequence[Tensor | None]) -> None:
        if not self.outputs:
            raise EachgradError(
                "optimizer.step() has already used this forward pass. Run the model again."
            )
        for index, grad in enumerate(grads):
            if grad is not None:
                self.cotangents[index] = grad + self.cotangents.get(index, 0)

    def release(self) -> None:
        """Free the graph, which the user's loss would otherwise keep alive."""
        self.call, self.outputs, self.cotangents = None, [], {}

    def batched(self) -> list[int]:
        """The outputs that the loss reads; for the model's own loss, the first one beside it."""
        with_rows = [index for index, output in enumerate(self.outputs) if output.ndim]
        return [index for index in with_rows if index in self.cotangents] or with_rows[:1]

    def shapes(self) -> list[list[int]]:
        return [list(self.outputs[index].shape) for index in self.batched()]

    def has_rows_for(self, records: int) -> bool:
        return {shape[min(self._batch_dim, len(shape) - 1)] for shape in self.shapes()} == {records}

    def rows(self) -> int:
        shapes = self.shapes()
        return shapes[0][min(self._batch_dim, len(shapes[0]) - 1)] if shapes else 1

    def losses(self, records: int, mean: bool, parameters: Mapping[str, Tensor]) -> Tensor:
        """[records] values, each with the gradient of its record's own loss."""
        pairs = [(self.outputs[index], grad) for index, grad in self.cotangents.items()]
        if records == 1:
            return torch.stack([(output * grad).sum() for output, grad in pairs]).sum()[None]
        batched = [(output, grad) for output, grad in pairs if output.ndim]
        for output, grad in pairs:
            if not output.ndim:
                batched += self._through_own_loss(output, grad, records, mean, parameters)
        total = None
        for output, grad in batched:
            wide = widened(grad)
            product = output * (wide * records if mean else wide)
            rows = product.movedim(self._dim(product), 0).reshape(records, -1).sum(1)
            total = rows if total is None else total + rows
        if total is None:
            raise EachgradError("The loss does not depend on any of the model's batched outputs.")
        return total

    def _dim(self, tensor: Tensor) -> int:
        return min(self._batch_dim, tensor.ndim - 1)

    def _through_own_loss(
        self, loss: Tensor, grad: Tensor, records: int, mean: bool, parameters: Mapping[str, Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Carry the gradient of a loss that the model computed down to the outputs beside it."""
        batched = {
            nodes.edge_of(output): output
            for output in self.outputs
            if output.ndim and output.shape[self._dim(output)] == records
        }
        head, reached = _head_of(loss, batched, parameters)
        if not reached:
            return []
        with ExitStack() as hooks:
            for node, output in reached:  # Or an output below another would count its share twice.
                hooks.enter_context(node.register_prehook(partial(_without, output)))
            for node in head:
                cross_entropy = nodes.operation(node) in ("NllLoss", "NllLoss2D")
                if cross_entropy and nodes.setting(node, "reduction") == _MEAN:
                    hooks.enter_context(node.register_hook(_own_divisors(node, records, mean)))
            outputs = [batched[edge] for edge in reached]
            grads = torch.autograd.grad(
                loss, outputs, grad, retain_graph=True, materialize_grads=True
            )
        return list(zip(outputs, grads, strict=True))


def _head_of(
    loss: Tensor, outputs: Mapping[nodes.Edge, Tensor], parameters: Mapping[str, Tensor]
) -> tuple[set[nodes.Node], list[nodes.Edge]]:
    """The nodes between ``loss`` and the outputs, and the outputs that it reaches."""
    names = {nodes.edge_of(parameter): name for name, parameter in parameters.items()}
    reached: dict[nodes.Edge, None] = {}
    head, pending = set(), [nodes.edge_of(loss)]
    while pending:
        edge = pending.pop()
        if edge in names:
            raise EachgradError(
                f"The model's scalar output depends on {names[edge]} other than through its "
                "batched outputs, so it cannot be split by record. Compute the loss from those "
                "outputs, or use eachgrad.PrivateTrainer with one loss for each record."
            )
        if edge in outputs:
            reached[edge] = None
        elif edge[0] is not None and edge[0] not in head:
            head.add(edge[0])
            pending += edge[0].next_functions
    return head, list(reached)


def _without(output: int, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.zeros_like(grad) if index == output and grad is not None else grad
        for index, grad in enumerate(grads)
    )


def _own_divisors(node: nodes.Node, records: int, mean: bool) -> Callable[..., Any]:
    """A hook that divides each record's cross-entropy by its own number of labels.

    The loss divides by the whole batch's, through which one record would rescale all the others.
    """
    saved = nodes.Saved()
    labels = saved.read(node, "target")
    if not mean or labels.numel() % records:
        raise EachgradError(
            "The model's own loss is a mean, "
            + ("over labels that do not divide among the records. " if mean else "not a sum. ")
            + 'Use loss_reduction="mean", and labels with a row for each record.'
        )
    counts = (labels != nodes.setting(node, "ignore_index")).view(records, -1).sum(1).clamp(min=1)
    factors = saved.read(node, "total_weight") / (records * counts)

    def rescale(grads: Sequence[Tensor], _: object) -> tuple[Tensor, ...]:
        rows = grads[0].reshape(records, -1)
        return (rows * factors[:, None].to(rows.dtype)).view(grads[0].shape), *grads[1:]

    return rescale


class Tap(torch.autograd.Function):
    """The identity on a pass's outputs. Its graph leads to the model's inputs, not its weights."""

    @staticmethod
    def forward(
        ctx: Any,
        forward_pass: ForwardPass,
        on_backward: Callable[[ForwardPass], None],
        anchor: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.forward_pass, ctx.on_backward = forward_pass, on_backward
        ctx.edges = nodes.gradient_edges([nodes.edge_of(tensor) for tensor in inputs])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in forward_pass.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise EachgradError(
                "create_graph=True cannot pass through a model from make_private. For a gradient "
                "penalty, use eachgrad.PrivateTrainer and add it to each record's loss."
            )
        ctx.on_backward(ctx.forward_pass)
        ctx.forward_pass.receive(grads)
        sent = [
            (output, grad)
            for output, grad in zip(ctx.forward_pass.outputs, grads, strict=True)
            if grad is not None
        ]
        if not (ctx.edges and sent):
            return (None,) * (3 + len(ctx.edges))
        outputs, cotangents = zip(*sent, strict=True)
        passed = torch.autograd.grad(
            outputs, ctx.edges, cotangents, retain_graph=True, allow_unused=True
        )
        return None, None, None, *passed

"""Catching the loss's gradient at the model's outputs, and turning it into per-sample losses.

The user's ``loss.backward()`` stops at the outputs. The pass through the model waits for
``optimizer.step()``, where it gives per-sample gradients and no summed one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eachgrad.compat.opacus import _divisors
from eachgrad.compat.opacus._check import Call
from eachgrad.compat.opacus._tensors import record_dim
from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.precision import widened


class ForwardPass:
    """The outputs of one call of the model, with their graph, and what backward has sent them."""

    def __init__(self, call: Call, outputs: list[Tensor], batch_dim: int) -> None:
        self.call: Call | None = call
        self.outputs = outputs
        self.cotangents: dict[int, Tensor] = {}
        self.shares_divisor = False  # Whether the user's loss divided by the batch's labels.
        self.anchor = torch.empty(0, requires_grad=True)  # Stands for the parameters in the graph.
        self._batch_dim = batch_dim

    def is_training(self) -> bool:
        """Whether the running backward pass would fill ``.grad``. ``autograd.grad`` would not."""
        return nodes.will_run(nodes.edge_of(self.anchor)[0])

    def receive(self, grads: Sequence[Tensor | None]) -> None:
        for index, grad in enumerate(grads):
            if grad is not None:
                self.cotangents[index] = grad + self.cotangents.get(index, 0)

    def forget(self) -> None:
        """Drop what backward has sent so far."""
        self.cotangents, self.shares_divisor = {}, False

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
        return {self.rows_of(self.outputs[index]) for index in self.batched()} == {records}

    def rows(self) -> int:
        batched = self.batched()
        return self.rows_of(self.outputs[batched[0]]) if batched else 1

    def rows_of(self, output: Tensor) -> int:
        return output.shape[record_dim(output, self._batch_dim)] if output.ndim else 1

    def record_dims(self, records: int) -> dict[int, int]:
        """For each output with a row for each record, the dimension of those rows."""
        return {
            index: record_dim(output, self._batch_dim)
            for index, output in enumerate(self.outputs)
            if output.ndim and self.rows_of(output) == records
        }

    def losses(self, records: int, mean: bool, parameters: Mapping[str, Tensor]) -> Tensor:
        """[records] values, each with the gradient of its record's own loss."""
        pairs = [(self.outputs[index], grad) for index, grad in self.cotangents.items()]
        if records == 1 and not (mean and self._own_loss_has_class_weights()):
            return torch.stack([(output * grad).sum() for output, grad in pairs]).sum()[None]
        batched = [(output, grad) for output, grad in pairs if output.ndim]
        for output, grad in pairs:
            if not output.ndim:
                batched += self._through_own_loss(output, grad, records, mean, parameters)
        total = None
        for output, grad in batched:
            wide = widened(grad)
            product = output * (wide * records if mean else wide)
            rows = (
                product.movedim(record_dim(product, self._batch_dim), 0).reshape(records, -1).sum(1)
            )
            total = rows if total is None else total + rows
        if total is None:
            raise EachgradError(
                "The loss does not depend on any of the model's batched outputs. Return the "
                "tensors that it is computed from, with one row for each record."
            )
        return total

    def _own_loss_has_class_weights(self) -> bool:
        """They would cancel for a record that is alone, and for no other."""
        losses = [self.outputs[index] for index in self.cotangents if not self.outputs[index].ndim]
        if not (losses and self.has_rows_for(1)):
            return False
        outputs = [nodes.edge_of(self.outputs[index]) for index in self.record_dims(1)]
        heads = (_head_of(loss, outputs, {})[0] for loss in losses)
        return any(_divisors.has_class_weights(node) for head in heads for node in head)

    def _through_own_loss(
        self, loss: Tensor, grad: Tensor, records: int, mean: bool, parameters: Mapping[str, Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Carry the gradient of a loss that the model computed down to the outputs beside it."""
        dims = self.record_dims(records)
        batched = {nodes.edge_of(self.outputs[index]): self.outputs[index] for index in dims}
        head, reached = _head_of(loss, batched, parameters)
        if not reached:
            return []
        rows = _divisors.Rows(
            {nodes.edge_of(self.outputs[index]): dim for index, dim in dims.items()}, records
        )
        rescalings = _divisors.own_divisors(head, rows, mean)
        with ExitStack() as hooks:
            for node, output in reached:  # Or an output below another would count its share twice.
                hooks.enter_context(node.register_prehook(partial(_without, output)))
            for node, factors in rescalings:
                hooks.enter_context(node.register_hook(partial(_rescaled, factors)))
            outputs = [batched[edge] for edge in reached]
            grads = torch.autograd.grad(
                loss, outputs, grad, retain_graph=True, materialize_grads=True
            )
        return list(zip(outputs, grads, strict=True))


def _head_of(
    loss: Tensor, outputs: Collection[nodes.Edge], parameters: Mapping[str, Tensor]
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


def _rescaled(factors: Tensor, grads: Sequence[Tensor], _: object) -> tuple[Tensor, ...]:
    return grads[0] * factors.to(grads[0].dtype), *grads[1:]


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
        if not ctx.forward_pass.outputs:
            raise EachgradError(
                "optimizer.step() has already used this forward pass. Run the model again."
            )
        if ctx.forward_pass.is_training():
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

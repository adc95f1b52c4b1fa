"""Catching the loss's gradient at the model's outputs, and turning it into per-record losses.

The user's ``loss.backward()`` stops at the outputs. The pass through the model waits for
``optimizer.step()``, where it gives per-sample gradients and no summed one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.precision import widened
from eachgrad.privacy.containers import map_tensors, tensors_in
from eachgrad.privacy.tracing.passes import TracedPass

_FLOAT16_BOOST = 2.0**15

Pairs = list[tuple[Tensor, Tensor]]  # Outputs, each with its gradient.


def record_dim(tensor: Tensor, batch_dim: int) -> int:
    """A vector has its records on dimension 0, whatever ``batch_dim`` says."""
    return min(batch_dim, tensor.ndim - 1)


def with_gradients(value: Any) -> list[Tensor]:
    return list(
        {id(tensor): tensor for tensor in tensors_in(value) if tensor.requires_grad}.values()
    )


def _ignore(call: "ModelCall") -> None:
    pass


class ModelCall:
    """The outputs of one call of the model, with their graph, and what backward has sent them."""

    def __init__(
        self,
        outputs: list[Tensor],
        batch_dim: int,
        model: nn.Module,
        traced: TracedPass | None = None,
    ) -> None:
        self.outputs, self.traced = outputs, traced
        # In float16, the gradient of a mean would underflow, or overflow under a GradScaler.
        self.widens = any(output.dtype == torch.float16 for output in outputs) and any(
            p.requires_grad and p.dtype != torch.float16 for p in model.parameters()
        )
        self.cotangents: dict[int, Tensor] = {}
        self.anchor = torch.zeros(0, requires_grad=True)  # Stands for the parameters in the graph.
        self.on_backward: Callable[[ModelCall], None] = _ignore
        self._batch_dim = batch_dim

    def tapped(self, output: Any, inputs: Any, on_backward: Callable[["ModelCall"], None]) -> Any:
        """``output``, with tensors whose graph stops here."""
        self.on_backward = on_backward
        new = OutputTap.apply(self, self.anchor, *with_gradients(inputs))  # type: ignore[no-untyped-call]
        stand_ins = dict(zip(map(id, self.outputs), new, strict=True))
        return map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), output)

    def is_training(self) -> bool:
        """Whether the running backward pass would fill ``.grad``. ``autograd.grad`` would not."""
        return nodes.will_run(nodes.edge_of(self.anchor)[0])

    def receive(self, grads: Sequence[Tensor | None]) -> None:
        for index, grad in enumerate(grads):
            if grad is not None:
                earlier, grad = self.cotangents.get(index), grad.as_subclass(Tensor)
                self.cotangents[index] = grad.clone() if earlier is None else earlier + grad

    def unscale(self, scale: Tensor | None, divisor: int) -> None:
        """Undo what a GradScaler and gradient accumulation have done to the loss."""
        if divisor != 1:
            self.cotangents = {n: widened(g) * divisor for n, g in self.cotangents.items()}
        if scale is not None:
            self.cotangents = {n: g / scale.to(g.device) for n, g in self.cotangents.items()}

    def release(self) -> None:
        """Free the graph, which the user's loss would otherwise keep alive."""
        self.outputs, self.cotangents, self.on_backward = [], {}, _ignore
        self.traced = None

    def _batched(self) -> list[Tensor]:
        """The outputs that the loss reads; for the model's own loss, the first one beside it."""
        with_rows = {index: output for index, output in enumerate(self.outputs) if output.ndim}
        read = [output for index, output in with_rows.items() if index in self.cotangents]
        return read or list(with_rows.values())[:1]

    def _rows_of(self, output: Tensor) -> int:
        return output.shape[record_dim(output, self._batch_dim)] if output.ndim else 1

    def rows(self) -> int:
        return next(map(self._rows_of, self._batched()), 1)

    def losses(
        self, records: int, mean: bool, parameters: Mapping[str, Tensor], telling: bool = False
    ) -> Tensor:
        """[records] values, each with the gradient of its record's own loss.

        Their terms may cancel. With ``telling``, the values are the sums of the terms' sizes.
        """
        pairs = [(self.outputs[index], grad) for index, grad in self.cotangents.items()]
        if records > 1:  # One record owns everything, even if squeeze() has taken its dimension.
            self._check_rows(records)
            pairs = self._at_rows(pairs, records, mean, parameters)
        elif telling:
            with suppress(EachgradError):
                pairs = self._at_rows(pairs, records, mean, parameters) or pairs
        if not pairs:
            raise EachgradError(
                "The loss does not depend on any of the model's batched outputs. Return the "
                "tensors that it is computed from, with one row for each record."
            )
        parts = []
        for output, grad in pairs:
            # A cast of its own, where the pass can bring each record's gradient into range.
            output = output.float() if output.dtype == torch.float16 else output
            terms = output * (widened(grad) * records if mean else widened(grad))
            terms = terms.movedim(record_dim(terms, self._batch_dim), 0) if records > 1 else terms
            rows = terms.reshape(records, -1)
            part = rows.sum(1)
            parts.append(part + (rows.abs().sum(1) - part).detach() if telling else part)
        return sum(parts[1:], parts[0])

    def _check_rows(self, records: int) -> None:
        if not self._batched():
            raise EachgradError(
                "The model returns only a scalar, which cannot be split by record. Return the "
                "batched outputs that the loss is computed from, or one loss for each record."
            )
        if set(map(self._rows_of, self._batched())) != {records}:
            raise EachgradError(
                f"The batch has {records} records, but the model's outputs have shapes "
                f"{[list(output.shape) for output in self._batched()]}. Each needs one row for "
                "each record, on dimension 0, or 1 with batch_first=False. Reshape them inside "
                "the model."
            )

    def _at_rows(
        self, pairs: Pairs, records: int, is_mean: bool, parameters: Mapping[str, Tensor]
    ) -> Pairs:
        found = [(output, grad) for output, grad in pairs if output.ndim]
        for output, grad in pairs:
            if not output.ndim:
                found += self._through_own_loss(output, grad, records, is_mean, parameters)
        return found

    def _through_own_loss(
        self,
        loss: Tensor,
        grad: Tensor,
        records: int,
        is_mean: bool,
        parameters: Mapping[str, Tensor],
    ) -> Pairs:
        """Carry the gradient of a loss that the model computed down to the outputs beside it."""
        batched = {
            nodes.edge_of(x): x for x in self.outputs if x.ndim and self._rows_of(x) == records
        }
        reached = _outputs_below(loss, batched, parameters)
        if not reached:
            return []
        with ExitStack() as hooks:
            for node, output in reached:  # Or an output below another would count its share twice.
                hooks.enter_context(node.register_prehook(partial(_without, output)))
            outputs = [batched[edge] for edge in reached]

            def pulled(factor: float) -> list[Tensor]:
                grads = torch.autograd.grad(
                    loss, outputs, grad * factor, retain_graph=True, materialize_grads=True
                )
                return [*grads] if factor == 1 else [widened(g) / factor for g in grads]

            if all(output.dtype != torch.float16 for output in outputs):
                return list(zip(outputs, pulled(1), strict=True))
            # At the scale of one record's loss, and far above it wherever that does not overflow.
            own = records if is_mean else 1
            both = zip(outputs, pulled(own * _FLOAT16_BOOST), pulled(own), strict=True)
            return [(output, fine.where(fine.isfinite(), coarse)) for output, fine, coarse in both]


def _outputs_below(
    loss: Tensor, outputs: Collection[nodes.Edge], parameters: Mapping[str, Tensor]
) -> list[nodes.Edge]:
    """The outputs that ``loss`` reaches. It may reach no parameter past them."""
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
    return list(reached)


def _without(output: int, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.zeros_like(grad) if index == output and grad is not None else grad
        for index, grad in enumerate(grads)
    )


class OutputTap(torch.autograd.Function):
    """The identity on a pass's outputs. Its graph leads to the model's inputs, not its weights."""

    @staticmethod
    def forward(
        ctx: Any,
        call: ModelCall,
        anchor: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.edges = nodes.gradient_edges([nodes.edge_of(tensor) for tensor in inputs])
        ctx.set_materialize_grads(False)
        return tuple(
            x.detach().float() if call.widens and x.dtype == torch.float16 else x.detach()
            for x in call.outputs
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise EachgradError(
                "create_graph=True cannot pass through a model from make_private. For a gradient "
                "penalty, use eachgrad.PrivateTrainer and add it to each record's loss."
            )
        if not ctx.call.outputs:
            raise EachgradError(
                "optimizer.step() has already used this forward pass. Run the model again."
            )
        if ctx.call.is_training():
            ctx.call.receive(grads)
            ctx.call.on_backward(ctx.call)
        sent = [
            (output, grad)
            for output, grad in zip(ctx.call.outputs, grads, strict=True)
            if grad is not None
        ]
        if not (ctx.edges and sent):
            return (None,) * (2 + len(ctx.edges))
        outputs, cotangents = zip(*sent, strict=True)
        passed = torch.autograd.grad(
            outputs, ctx.edges, cotangents, retain_graph=True, allow_unused=True
        )
        return None, None, *passed

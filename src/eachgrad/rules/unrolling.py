"""Backpropagation through time, for fused layers that keep their gates to themselves.

Whatever does not depend on the step before is done for all steps at once, and both directions go
together, so that the loops launch few operators. Inside, tensors are
``[directions, steps, batch, features]``, with each direction's steps in the order that it takes
them, and any padding last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

RELU, TANH, LSTM, GRU = range(4)  # As cuDNN numbers them.


class Layer(NamedTuple):
    """One layer's weights and first states. Each has the directions on dimension 0."""

    input_weight: Tensor  # [directions, gates, inputs]
    hidden_weight: Tensor  # [directions, gates, outputs]
    biases: tuple[Tensor, Tensor] | None  # [directions, 1, gates], for the two weights
    projection: Tensor | None  # [directions, outputs, hidden]
    first_output: Tensor  # [directions, batch, outputs]
    first_cell: Tensor | None  # [directions, batch, hidden]


class Product(NamedTuple):
    """A weight's gradient is the sum of ``grads ⊗ inputs`` over the steps."""

    grads: Tensor
    inputs: Tensor


@dataclass(frozen=True)
class Timeline:
    """Which way each direction reads sequences of shape ``[steps, batch, features]``."""

    steps: int
    backwards: Sequence[bool]  # For each direction.
    lengths: Tensor | None = None  # [batch], if some sequences are padded.

    @cached_property
    def _clock(self) -> Tensor:
        assert self.lengths is not None
        return torch.arange(self.steps, device=self.lengths.device)[:, None]

    def _reversed(self, sequence: Tensor) -> Tensor:
        if self.lengths is None:
            return sequence.flip(0)
        sources = (self.lengths - 1 - self._clock) % self.steps  # Padding stays padding.
        return sequence.gather(0, sources[..., None].expand_as(sequence))

    def turned(self, sequences: Sequence[Tensor] | Tensor) -> list[Tensor]:
        """One sequence for each direction, put into that direction's order, or back."""
        pairs = zip(sequences, self.backwards, strict=True)
        return [self._reversed(sequence) if turns else sequence for sequence, turns in pairs]

    def split(self, sequence: Tensor) -> Tensor:
        """A fresh tensor from a layer's output, in which the directions stand side by side."""
        return torch.stack(self.turned(sequence.chunk(len(self.backwards), dim=2)))

    def unpadded(self, tensor: Tensor) -> Tensor:
        if self.lengths is None:
            return tensor
        return tensor.masked_fill((self._clock >= self.lengths)[..., None], 0)

    def add_at_last_step(self, tensor: Tensor, values: Tensor | None) -> None:
        if values is None:
            return
        if self.lengths is None:
            tensor[:, -1] += values
        else:
            last = (self.lengths - 1)[:, None].expand_as(values)
            tensor.scatter_add_(1, last[:, None], values[:, None])


def unroll(
    mode: int,
    layers: Sequence[Layer],
    timeline: Timeline,
    inputs: Tensor,
    outputs: Tensor,
    output_grad: Tensor | None,
    last_grads: Sequence[tuple[Tensor | None, Tensor | None]],
) -> list[list[Product]]:
    """For each layer, the products of its input weight, its hidden weight and any projection.

    ``inputs``, ``outputs`` and ``output_grad`` are ``[steps, batch, features]``, with zeros for
    padding. ``last_grads`` has the gradients of each layer's last output and last cell.
    """
    runs = []
    for layer in layers:
        read = torch.stack(timeline.turned([inputs] * len(timeline.backwards)))
        input_gates = _times(read, layer.input_weight.mT, layer.biases and layer.biases[0])
        if layer is layers[-1]:
            written = timeline.split(outputs)
        else:  # Only the top layer's outputs were saved.
            written = timeline.unpadded(_outputs(mode, layer, input_gates))
            inputs = torch.cat(timeline.turned(written), dim=2)
        runs.append((read, input_gates, written))

    products: list[list[Product]] = []
    for layer, (last_grad, last_cell_grad) in zip(layers[::-1], last_grads[::-1], strict=True):
        read, input_gates, written = runs.pop()
        grads = torch.zeros_like(written) if output_grad is None else timeline.split(output_grad)
        timeline.add_at_last_step(grads, last_grad)
        previous = torch.cat([layer.first_output[:, None], written[:, :-1]], dim=1)
        projected: list[Product] = []
        if mode == LSTM:
            cell_grads = grads.new_zeros(*grads.shape[:3], input_gates.shape[3] // 4)
            timeline.add_at_last_step(cell_grads, last_cell_grad)
            gates = input_gates.add_(_hidden_gates(layer, previous))
            input_grads, projected = _lstm_grads(layer, gates, grads, cell_grads)
            hidden_grads = input_grads
        elif mode == GRU:
            input_grads, hidden_grads = _gru_grads(layer, input_gates, previous, grads)
        else:
            slopes = (written > 0).to(written.dtype) if mode == RELU else 1 - written.square()
            input_grads = hidden_grads = _back_through_outputs(layer, grads, slopes, None)
        products.append([Product(input_grads, read), Product(hidden_grads, previous), *projected])
        if runs:
            sent_down = timeline.turned(_times(input_grads, layer.input_weight, None))
            output_grad = reduce(torch.add, sent_down)
    return products[::-1]


def _hidden_gates(layer: Layer, previous: Tensor) -> Tensor:
    return _times(previous, layer.hidden_weight.mT, layer.biases and layer.biases[1])


def _times(sequences: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    rows = sequences.flatten(1, 2)
    product = rows @ matrices if bias is None else torch.baddbmm(bias, rows, matrices)
    return product.view(*sequences.shape[:3], -1)


def _outputs(mode: int, layer: Layer, input_gates: Tensor) -> Tensor:
    """The layer's forward pass."""
    output, cell, outputs = layer.first_output, layer.first_cell, []
    weight, bias = layer.hidden_weight.mT, layer.biases[1] if layer.biases else None
    if bias is not None and mode != GRU:
        input_gates = input_gates + bias[:, None]
    for gates in input_gates.unbind(1):
        if mode == GRU:
            hidden_gates = output @ weight if bias is None else torch.baddbmm(bias, output, weight)
            _, update, candidate = _gru_gates(gates, hidden_gates)
            output = candidate.lerp(output, update)
        elif cell is not None:
            admit, forget, candidate, emit = _lstm_gates(gates.baddbmm(output, weight))
            cell = (forget * cell).addcmul_(admit, candidate)
            output = cell.tanh().mul_(emit)
            output = output if layer.projection is None else output @ layer.projection.mT
        else:
            output = gates.baddbmm(output, weight)
            output = output.relu_() if mode == RELU else output.tanh_()
        outputs.append(output)
    return torch.stack(outputs, dim=1)


def _gru_gates(input_gates: Tensor, hidden_gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size = input_gates.shape[-1] // 3
    (from_input, new), (from_hidden, old) = (
        gates.split([2 * size, size], dim=-1) for gates in (input_gates, hidden_gates)
    )
    reset, update = (from_input + from_hidden).sigmoid_().chunk(2, dim=-1)
    return reset, update, new.addcmul(reset, old).tanh_()


def _lstm_gates(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    admit, forget, _, emit = gates.sigmoid().chunk(4, dim=-1)
    return admit, forget, gates.chunk(4, dim=-1)[2].tanh(), emit


def _back_through_outputs(
    layer: Layer, grads: Tensor, slopes: Tensor, kept: Tensor | None
) -> Tensor:
    """Turn ``slopes``, each output's derivative by its hidden gates, into those gates' gradients.

    ``kept`` is the share of the previous output that an output takes over. ``grads`` gains what
    later steps send back.
    """
    output_grads, gate_grads = grads.unbind(1), slopes.unbind(1)
    by_gate = slopes.unflatten(3, (-1, grads.shape[3])).unbind(1)
    for time in reversed(range(len(output_grads))):
        by_gate[time].mul_(output_grads[time][:, :, None])
        if time:
            output_grads[time - 1].baddbmm_(gate_grads[time], layer.hidden_weight)
        if time and kept is not None:
            output_grads[time - 1].addcmul_(output_grads[time], kept[:, time])
    return slopes


def _gru_grads(
    layer: Layer, input_gates: Tensor, previous: Tensor, grads: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the input gates and of the hidden gates, which differ by the reset gate."""
    hidden_gates = _hidden_gates(layer, previous)
    reset, update, candidate = _gru_gates(input_gates, hidden_gates)
    by_candidate = (1 - update) * (1 - candidate.square())
    by_reset = by_candidate * hidden_gates.chunk(3, dim=3)[2] * reset * (1 - reset)
    by_update = (previous - candidate) * update * (1 - update)
    slopes = torch.cat([by_reset, by_update, by_candidate * reset], dim=3)
    hidden_grads = _back_through_outputs(layer, grads, slopes, update)
    common = hidden_grads[..., : 2 * grads.shape[3]]
    return torch.cat([common, by_candidate.mul_(grads)], dim=3), hidden_grads


def _lstm_grads(
    layer: Layer, gates: Tensor, grads: Tensor, cell_grads: Tensor
) -> tuple[Tensor, list[Product]]:
    """The gates' gradients, and the product of any projection."""
    assert layer.first_cell is not None
    admit, forget, candidate, emit = _lstm_gates(gates)
    cells = torch.cat([layer.first_cell[:, None], admit * candidate], dim=1)
    each_cell, each_forget = cells.unbind(1), forget.unbind(1)
    for time, share in enumerate(each_forget):
        each_cell[time + 1].addcmul_(share, each_cell[time])
    squashed = cells[:, 1:].tanh()

    # The derivatives of a step's cell by the first three gates, and of its output by the fourth.
    slopes = [
        candidate * admit * (1 - admit),
        cells[:, :-1] * forget * (1 - forget),
        admit * (1 - candidate.square()),
        squashed * emit * (1 - emit),
    ]
    by_gate = torch.stack(slopes, dim=3)
    gate_grads, output_by_cell = by_gate.flatten(3), emit * (1 - squashed.square())
    parts = (
        grads,
        cell_grads,
        output_by_cell,
        by_gate[:, :, :, :3],
        by_gate[:, :, :, 3],
        gate_grads,
    )
    output_grads, each_cell_grad, by_cell, cell_gates, emit_gate, each_gate_grad = (
        part.unbind(1) for part in parts
    )
    for time in reversed(range(len(output_grads))):
        grad = output_grads[time]
        grad = grad if layer.projection is None else grad @ layer.projection
        cell_grad = each_cell_grad[time].addcmul_(grad, by_cell[time])
        cell_gates[time].mul_(cell_grad[:, :, None])
        emit_gate[time].mul_(grad)
        if time:
            each_cell_grad[time - 1].addcmul_(cell_grad, each_forget[time])
            output_grads[time - 1].baddbmm_(each_gate_grad[time], layer.hidden_weight)
    return gate_grads, [] if layer.projection is None else [Product(grads, emit * squashed)]

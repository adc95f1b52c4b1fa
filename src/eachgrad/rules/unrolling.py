"""Backpropagation through time, for fused layers that keep their gates to themselves.

Whatever does not depend on the step before is done for all steps at once, and both directions go
together, so that the loops launch few operators. Inside, tensors are
``[directions, steps, batch, features]``, with each direction's steps in the order that it takes
them, and any padding last. Curvature runs this under ``torch.vmap``, so no gradient is added to in
place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

RELU, TANH, LSTM, GRU = range(4)  # As cuDNN numbers them.

# Each multiplies its first argument by the function's slope where its value is the second.
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


class RecurrentLayer(NamedTuple):
    """One layer's weights and first states. Each has the directions on dimension 0."""

    input_weight: Tensor  # [directions, gates, inputs]
    hidden_weight: Tensor  # [directions, gates, outputs]
    biases: tuple[Tensor, Tensor] | None  # [directions, 1, gates], for the two weights
    projection: Tensor | None  # [directions, outputs, hidden]
    first_output: Tensor  # [directions, batch, outputs]
    first_cell: Tensor | None  # [directions, batch, hidden]


class WeightFactors(NamedTuple):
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
        """From a layer's output, in which the directions stand side by side."""
        return torch.stack(self.turned(sequence.chunk(len(self.backwards), dim=2)))

    def unpadded(self, tensor: Tensor) -> Tensor:
        if self.lengths is None:
            return tensor
        return tensor.masked_fill((self._clock >= self.lengths)[..., None], 0)

    def added_at_last_step(self, tensor: Tensor, values: Tensor | None) -> Tensor:
        if values is None:
            return tensor
        if self.lengths is None:
            return torch.cat([tensor[:, :-1], tensor[:, -1:] + values[:, None]], dim=1)
        is_last = (self._clock == self.lengths - 1)[..., None]
        return torch.where(is_last, tensor + values[:, None], tensor)


def unroll(
    mode: int,
    layers: Sequence[RecurrentLayer],
    timeline: Timeline,
    inputs: Tensor,
    outputs: Tensor,
    output_grad: Tensor | None,
    last_grads: Sequence[tuple[Tensor | None, Tensor | None]],
) -> list[list[WeightFactors]]:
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

    products: list[list[WeightFactors]] = []
    for layer, (last_grad, last_cell_grad) in zip(layers[::-1], last_grads[::-1], strict=True):
        read, input_gates, written = runs.pop()
        grads = torch.zeros_like(written) if output_grad is None else timeline.split(output_grad)
        grads = timeline.added_at_last_step(grads, last_grad)
        previous = torch.cat([layer.first_output[:, None], written[:, :-1]], dim=1)
        projected: list[WeightFactors] = []
        if mode == LSTM:
            zeros = written.new_zeros(()).expand(*grads.shape[:3], input_gates.shape[3] // 4)
            cell_grads = timeline.added_at_last_step(zeros, last_cell_grad)
            gates = input_gates.add_(_hidden_gates(layer, previous))
            input_grads, projected = _lstm_grads(layer, gates, grads, cell_grads)
            hidden_grads = input_grads
        elif mode == GRU:
            input_grads, hidden_grads = _gru_grads(layer, input_gates, previous, grads)
        else:
            slopes = (written > 0).to(written.dtype) if mode == RELU else 1 - written.square()
            input_grads = hidden_grads = _back_through_outputs(layer, grads, slopes, None)[0]
        products.append(
            [WeightFactors(input_grads, read), WeightFactors(hidden_grads, previous), *projected]
        )
        if runs:
            sent_down = timeline.turned(_times(input_grads, layer.input_weight, None))
            output_grad = reduce(torch.add, sent_down)
    return products[::-1]


def _hidden_gates(layer: RecurrentLayer, previous: Tensor) -> Tensor:
    return _times(previous, layer.hidden_weight.mT, layer.biases and layer.biases[1])


def _times(sequences: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    rows = sequences.flatten(1, 2)
    product = rows @ matrices if bias is None else torch.baddbmm(bias, rows, matrices)
    return product.view(*sequences.shape[:3], -1)


def _outputs(mode: int, layer: RecurrentLayer, input_gates: Tensor) -> Tensor:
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
    layer: RecurrentLayer, grads: Tensor, slopes: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the hidden gates, and of the outputs with what later steps send back.

    ``slopes`` are each output's derivatives by its hidden gates, and ``kept`` is the share of the
    previous output that it takes over.
    """
    output_grads, gate_grads = list(grads.unbind(1)), []
    by_gate = slopes.unflatten(3, (-1, grads.shape[3])).unbind(1)
    for time in reversed(range(len(output_grads))):
        gate_grads.append((by_gate[time] * output_grads[time][:, :, None]).flatten(2))
        if time:
            grad = output_grads[time - 1].baddbmm(gate_grads[-1], layer.hidden_weight)
            if kept is not None:
                grad = grad.addcmul(output_grads[time], kept[:, time])
            output_grads[time - 1] = grad
    return torch.stack(gate_grads[::-1], dim=1), torch.stack(output_grads, dim=1)


def _gru_grads(
    layer: RecurrentLayer, input_gates: Tensor, previous: Tensor, grads: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the input gates and of the hidden gates, which differ by the reset gate."""
    hidden_gates = _hidden_gates(layer, previous)
    reset, update, candidate = _gru_gates(input_gates, hidden_gates)
    by_candidate = _through_tanh(1 - update, candidate)
    by_reset = _through_sigmoid(by_candidate * hidden_gates.chunk(3, dim=3)[2], reset)
    by_update = _through_sigmoid(previous - candidate, update)
    slopes = torch.cat([by_reset, by_update, by_candidate * reset], dim=3)
    hidden_grads, grads = _back_through_outputs(layer, grads, slopes, update)
    common = hidden_grads[..., : 2 * grads.shape[3]]
    return torch.cat([common, by_candidate * grads], dim=3), hidden_grads


def _lstm_grads(
    layer: RecurrentLayer, gates: Tensor, grads: Tensor, cell_grads: Tensor
) -> tuple[Tensor, list[WeightFactors]]:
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
        _through_sigmoid(candidate, admit),
        _through_sigmoid(cells[:, :-1], forget),
        _through_tanh(admit, candidate),
        _through_sigmoid(squashed, emit),
    ]
    by_gate = torch.cat(slopes, dim=3).unbind(1)
    by_cell = _through_tanh(emit, squashed).unbind(1)
    output_grads, from_later, gate_grads = list(grads.unbind(1)), list(cell_grads.unbind(1)), []
    for time in reversed(range(len(output_grads))):
        grad = output_grads[time]
        grad = grad if layer.projection is None else grad @ layer.projection
        cell_grad = from_later.pop().addcmul(grad, by_cell[time])
        gate_grads.append(torch.cat([*[cell_grad] * 3, grad], dim=2).mul_(by_gate[time]))
        if time:
            from_later[-1] = from_later[-1].addcmul(cell_grad, each_forget[time])
            earlier = output_grads[time - 1]
            output_grads[time - 1] = earlier.baddbmm(gate_grads[-1], layer.hidden_weight)
    projected = []
    if layer.projection is not None:
        projected.append(WeightFactors(torch.stack(output_grads, dim=1), emit * squashed))
    return torch.stack(gate_grads[::-1], dim=1), projected

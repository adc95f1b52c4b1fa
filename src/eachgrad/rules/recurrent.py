"""oneDNN's fused LSTM layer. The CPU runs every other recurrent layer as linear steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form, Outer
from eachgrad.precision import widened
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site

_READS = ["input", "hx_", "cx_", "result0", "reverse", "has_biases"]
_READS += [f"weight{index}" for index in range(4)]


class _Steps(NamedTuple):
    """Each is [samples, positions, features]."""

    inputs: Tensor
    previous_outputs: Tensor
    gate_grads: Tensor


def _unroll(site: Site) -> _Steps:
    """The node keeps its gates to itself, so work them out again and go back through time."""

    def in_order(sequence: Tensor) -> Tensor:
        return sequence.flip(0) if site.saved("reverse") else sequence

    inputs, outputs = in_order(site.saved("input")), in_order(site.saved("result0"))
    state_shape = outputs.shape[1:]
    previous = torch.cat([site.saved("hx_").reshape(1, *state_shape), outputs[:-1]])
    gates = inputs @ site.saved("weight0").T + previous @ site.saved("weight1").T
    if site.saved("has_biases"):
        gates += site.saved("weight2") + site.saved("weight3")
    admit, forget, _, emit = gates.sigmoid().chunk(4, dim=2)
    candidate = gates.chunk(4, dim=2)[2].tanh()
    cells = [site.saved("cx_").reshape(state_shape)]
    for time in range(len(gates)):
        cells.append(forget[time] * cells[-1] + admit[time] * candidate[time])
    all_cells = torch.stack(cells)
    squashed = all_cells[1:].tanh()

    # The derivatives of a step's cell, and of its output, by the gates.
    cell_by_gates = torch.stack(
        [
            candidate * admit * (1 - admit),
            all_cells[:-1] * forget * (1 - forget),
            admit * (1 - candidate.square()),
        ],
        dim=2,
    )
    output_by_gate = squashed * emit * (1 - emit)
    output_by_cell = emit * (1 - squashed.square())

    sequence_grad, output_grad, cell_grad = (
        outputs.new_zeros(shape) if grad is None else widened(grad).reshape(shape)
        for grad, shape in zip(site.grads, (outputs.shape, state_shape, state_shape), strict=False)
    )
    sequence_grad, gate_grads = in_order(sequence_grad), torch.empty_like(gates)
    for time in reversed(range(len(gates))):
        output_grad = output_grad + sequence_grad[time]
        cell_grad = cell_grad + output_grad * output_by_cell[time]
        through_cell = (cell_grad[:, None] * cell_by_gates[time]).flatten(1)
        torch.cat([through_cell, output_grad * output_by_gate[time]], dim=1, out=gate_grads[time])
        output_grad, cell_grad = gate_grads[time] @ site.saved("weight1"), cell_grad * forget[time]
    parts = (inputs, previous, gate_grads)
    return _Steps(*(site.by_sample(part, 1).flatten(1, 2) for part in parts))


def _along_the_batch(site: Site) -> bool:
    axes = map(site._axis_of, site._layouts)
    return all(axis is None or axis[0] == -2 for axis in axes)


@rule("MkldnnRnnLayerBackward0", 1, when=_along_the_batch, reads=_READS)
@rule("MkldnnRnnLayerBackward0", 2, when=_along_the_batch, reads=_READS)
def lstm_weight(site: Site) -> Form:
    steps = site.once(_unroll)
    inputs = steps.inputs if site.slot == 1 else steps.previous_outputs
    return Outer(steps.gate_grads, inputs, gradient=0)


@rule("MkldnnRnnLayerBackward0", 3, when=_along_the_batch, reads=_READS)
@rule("MkldnnRnnLayerBackward0", 4, when=_along_the_batch, reads=_READS)
def lstm_bias(site: Site) -> Form:
    return Dense(site.once(_unroll).gate_grads.sum(1))

"""Fused recurrent layers: oneDNN's LSTM, cuDNN's RNN, LSTM and GRU, and CUDA's cells.

Every other recurrent layer runs as linear steps.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from eachgrad.forms import Dense, Form, Outer, Reshape, move
from eachgrad.graph import nodes
from eachgrad.graph.families.recurrent import is_weight, sequence_owners
from eachgrad.graph.layout import Grid, collapsed
from eachgrad.precision import widened
from eachgrad.rules.registry import Rule, add_rule, rule
from eachgrad.rules.site import Site
from eachgrad.rules.unrolling import LSTM, RecurrentLayer, Timeline, WeightFactors, unroll

_Factors = list[tuple[Tensor, Tensor | None]]
"""For each weight, its output's gradients and its inputs. A bias has no inputs."""


def _in_order_of_weights(layers: Sequence[Sequence[WeightFactors]], has_biases: bool) -> _Factors:
    """Each factor is ``[steps, batch, features]``."""
    factors: _Factors = []
    for products in layers:
        for direction in range(len(products[0].grads)):
            matrices = [(grads[direction], inputs[direction]) for grads, inputs in products]
            biases = [(grads, None) for grads, _ in matrices[:2] if has_biases]
            factors += [*matrices[:2], *biases, *matrices[2:]]
    return factors


def _form(site: Site, factors: _Factors, by_sample: Callable[[Tensor], Tensor]) -> Form:
    """The weights follow the sequence, which is the node's first input."""
    grads, inputs = factors[site.slot - 1]
    if inputs is None:
        form: Form = Dense(by_sample(grads.sum(0, keepdim=True)).sum(1))
    else:
        form = Outer(by_sample(grads), by_sample(inputs), gradient=0)
    return move(form, Reshape(site.shape))


def _sample_by_sample(site: Site, factors: _Factors) -> Form:
    return _form(site, factors, lambda part: site.by_sample(part, 1).flatten(1, 2))


def _wide_grads(site: Site) -> list[Tensor | None]:
    """The gradients of the sequence, the last outputs and the last cells."""
    return [None if grad is None else widened(grad) for grad in site.grads[:3]]


def _onednn_factors(site: Site) -> _Factors:
    """The node is one direction of one layer."""
    outputs, has_biases = site.saved("result0"), site.saved("has_biases")
    weights = [site.saved(f"weight{index}")[None] for index in range(4)]
    output_grad, *last_grads = _wide_grads(site)
    first_output, first_cell, last_output_grad, last_cell_grad = (
        None if state is None else state.reshape(1, *outputs.shape[1:])
        for state in (site.saved("hx_"), site.saved("cx_"), *last_grads)
    )
    biases = (weights[2][:, None], weights[3][:, None]) if has_biases else None
    assert first_output is not None
    layer = RecurrentLayer(weights[0], weights[1], biases, None, first_output, first_cell)
    timeline = Timeline(len(outputs), [site.saved("reverse")])
    sequences = site.saved("input"), outputs, output_grad
    products = unroll(LSTM, [layer], timeline, *sequences, [(last_output_grad, last_cell_grad)])
    return _in_order_of_weights(products, has_biases=True)


def _along_the_batch(site: Site) -> bool:
    axes = map(site._axis_of, site._layouts)
    return all(axis is None or axis[0] == -2 for axis in axes)


_ONEDNN = ["input", "hx_", "cx_", "result0", "reverse", "has_biases"]
_ONEDNN += [f"weight{index}" for index in range(4)]


@rule("MkldnnRnnLayerBackward0", 1, when=_along_the_batch, reads=_ONEDNN)
@rule("MkldnnRnnLayerBackward0", 2, when=_along_the_batch, reads=_ONEDNN)
@rule("MkldnnRnnLayerBackward0", 3, when=_along_the_batch, reads=_ONEDNN)
@rule("MkldnnRnnLayerBackward0", 4, when=_along_the_batch, reads=_ONEDNN)
def onednn_weight(site: Site) -> Form:
    return _sample_by_sample(site, site.once(_onednn_factors))


def _cudnn_layers(site: Site) -> list[RecurrentLayer]:
    """Under autocast each weight is one column of a flat buffer, so shapes come from settings."""
    each, directions = site.saved("weight_stride0"), 1 + site.saved("bidirectional")
    hidden_size, projects = site.saved("hidden_size"), site.saved("proj_size") > 0
    gates = hidden_size * (1, 1, 4, 3)[site.saved("mode")]
    layers = []
    for first in range(0, len(site.saved("hx")), directions):
        own = site.saved("weight")[first * each : (first + directions) * each]
        weights = [torch.stack(own[kind::each]) for kind in range(each)]
        input_weight, hidden_weight = (w.view(directions, gates, -1) for w in weights[:2])
        biases = [bias.view(directions, 1, gates) for bias in weights[2 : each - projects]]
        states = slice(first, first + directions)
        layers.append(
            RecurrentLayer(
                input_weight,
                hidden_weight,
                (biases[0], biases[1]) if biases else None,
                weights[-1].view(directions, -1, hidden_size) if projects else None,
                site.saved("hx")[states],
                site.saved("cx")[states] if site.saved("mode") == LSTM else None,
            )
        )
    return layers


def _cudnn_factors(site: Site) -> _Factors:
    """The node is all the layers."""
    layers, batch_sizes = _cudnn_layers(site), site.saved("batch_sizes")
    output_grad, *last_grads = _wide_grads(site)

    def time_first(sequence: Tensor) -> Tensor:
        if batch_sizes:
            packed = PackedSequence(sequence, torch.tensor(batch_sizes, device="cpu"))
            return pad_packed_sequence(packed)[0]
        return sequence.transpose(0, 1) if site.saved("batch_first") else sequence

    inputs, outputs = time_first(site.saved("input")), time_first(site.saved("result0"))
    output_grad = None if output_grad is None else time_first(output_grad)
    lengths = None
    if batch_sizes:
        reached = np.array(batch_sizes)[:, None] > np.arange(batch_sizes[0])
        lengths = torch.from_numpy(reached.sum(0)).to(inputs.device, non_blocking=True)
    timeline = Timeline(len(inputs), [False, True][: 1 + site.saved("bidirectional")], lengths)
    by_layer = [
        [None] * len(layers) if grad is None else grad.chunk(len(layers)) for grad in last_grads
    ]
    pairs = list(zip(*by_layer, strict=True))
    products = unroll(site.saved("mode"), layers, timeline, inputs, outputs, output_grad, pairs)
    return _in_order_of_weights(products, has_biases=layers[0].biases is not None)


def _cudnn_owners(site: Site) -> Grid | None:
    """The sample that owns each sequence, if all the outputs agree."""
    claims = [sequence_owners((site.node, k), layout) for k, layout in site._layouts.items()]
    found = [owners for owners in claims if owners is not None]
    agreed = collapsed(np.stack(found), [0]) if len(found) == len(claims) else None
    return None if agreed is None else agreed[0]


def _cudnn_applies(site: Site) -> bool:
    # The masks of a dropout between layers lie in cuDNN's reserve, whose format is its own.
    drops = nodes.setting(site.node, "train") and nodes.setting(site.node, "dropout") > 0
    if drops and nodes.setting(site.node, "num_layers") > 1:
        return False
    return is_weight(site.node, site.slot) and site.once(_cudnn_owners) is not None


def cudnn_weight(site: Site) -> Form:
    factors = site.once(_cudnn_factors)
    is_regular = all(layout.owners is None for layout in site._layouts.values())
    if is_regular and not site.saved("batch_sizes"):
        return _sample_by_sample(site, factors)
    owners = site.once(_cudnn_owners)
    assert owners is not None
    return site._pooled(_form(site, factors, lambda part: part.transpose(0, 1)), owners)


_CUDNN = """
    input weight weight_stride0 hx cx result0 mode hidden_size proj_size num_layers batch_first
    dropout train bidirectional batch_sizes
"""
add_rule(
    "CudnnRnnBackward0",
    None,
    Rule(cudnn_weight, _cudnn_applies, tuple(_CUDNN.split()), takes_any_layout=True),
)


def _lstm_cell_gate_grads(site: Site) -> Tensor:
    """The node's own kernel, which gives the gradients before it sums them over the batch."""
    saved = map(site.narrow, ("cx", "result1", "result2"))
    backward = torch.ops.aten._thnn_fused_lstm_cell_backward_impl
    gate_grads: Tensor = backward(*site.grads[:2], *saved, False)[0]
    return gate_grads


def _gru_cell_gate_grads(site: Site) -> Sequence[Tensor]:
    backward = torch.ops.aten._thnn_fused_gru_cell_backward
    gate_grads: Sequence[Tensor] = backward(site.narrow_grad, site.narrow("result1"), False)[:2]
    return gate_grads


_LSTM_CELL = ["cx", "result1", "result2"]


@rule("ThnnFusedLstmCellBackward0", 3, when=_along_the_batch, reads=_LSTM_CELL)
@rule("ThnnFusedLstmCellBackward0", 4, when=_along_the_batch, reads=_LSTM_CELL)
def lstm_cell_bias(site: Site) -> Form:
    """A cell's weights are outside its node, in plain matrix products."""
    return Dense(widened(site.by_sample(site.once(_lstm_cell_gate_grads))).sum(1))


@rule("ThnnFusedGruCellBackward0", 3, reads=["result1"])
@rule("ThnnFusedGruCellBackward0", 4, reads=["result1"])
def gru_cell_bias(site: Site) -> Form:
    return Dense(widened(site.by_sample(site.once(_gru_cell_gate_grads)[site.slot - 3])).sum(1))

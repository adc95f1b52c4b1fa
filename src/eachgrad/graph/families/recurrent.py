"""cuDNN's recurrent layers: all layers and directions in one node.

Its inputs are the sequences, the weights and the first states. Its outputs are the sequences and
the last states. Packed sequences are ``[rows, features]``: step 0 of every sequence, longest
first, then step 1 of those that have one, and so on. ``batch_sizes`` counts each step's rows.
"""

from collections.abc import Sequence

import numpy as np

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Claim, NodeStep, Routed, Verdict, derives, routes
from eachgrad.graph.families.indexing import scattered
from eachgrad.graph.layout import Grid, Layout, collapsed, stretched
from eachgrad.graph.nodes import Edge, Node


def is_weight(node: Node, slot: int) -> bool:
    layers = nodes.setting(node, "num_layers") * (1 + nodes.setting(node, "bidirectional"))
    return bool(1 <= slot <= layers * nodes.setting(node, "weight_stride0"))


def _batch_dim(node: Node, is_state: bool) -> int:
    """States are ``[layers × directions, batch, features]``, however the sequences lie."""
    in_front = nodes.setting(node, "batch_first") or nodes.setting(node, "batch_sizes")
    return int(is_state or not in_front)


def _sequence_of_each_row(batch_sizes: Sequence[int]) -> Grid:
    return np.concatenate([np.arange(size) for size in batch_sizes])


def sequence_owners(output: Edge, layout: Layout) -> Grid | None:
    """The owner of each sequence of the batch, by one output. None if two samples share one."""
    node, is_state, shape = output[0], output[1] > 0, tuple(nodes.metadata(output).shape)
    dim, batch_sizes = _batch_dim(node, is_state), nodes.setting(node, "batch_sizes")
    others = [other for other in range(len(shape)) if other != dim]
    owners = collapsed(stretched(layout.grid(shape), shape, [dim]), others)
    if owners is None or is_state or not batch_sizes:
        return None if owners is None else owners.ravel()
    found = scattered(owners.ravel(), batch_sizes[:1], (_sequence_of_each_row(batch_sizes),))
    return found.grid if isinstance(found, Claim) else None


@derives("CudnnRnn")
def whole_sequences(step: NodeStep) -> Verdict:
    if step.dim != _batch_dim(step.node, is_state=step.output > 0):
        return UNKNOWN
    if is_weight(step.node, step.slot):
        return SHARED
    if step.setting("batch_sizes"):
        return UNKNOWN
    return step.to(_batch_dim(step.node, is_state=step.slot > 0))


@routes("CudnnRnn")
def sequence_by_sequence(step: NodeStep) -> Routed:
    if is_weight(step.node, step.slot):
        return SHARED
    if (owners := sequence_owners((step.node, step.output), step.layout)) is None:
        return UNKNOWN
    if step.slot == 0 and step.setting("batch_sizes"):
        owners = owners[_sequence_of_each_row(step.setting("batch_sizes"))]
    dim = _batch_dim(step.node, is_state=step.slot > 0)
    return Claim(owners.reshape([-1 if k == dim else 1 for k in range(len(step.input_shape))]))

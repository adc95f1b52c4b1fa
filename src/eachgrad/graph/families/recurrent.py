"""cuDNN's recurrent layers, and packed sequences.

A packed sequence is ``[rows, features]``: first step 0 of every sequence, longest first, then step
1 of those that have one, and so on. ``batch_sizes`` counts the rows of each step.
"""

from collections.abc import Sequence

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Step, Verdict, derives
from eachgrad.graph.families.pieces import Piece, owners_along, sole_owners, traces
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node


def batch_dim(node: Node, is_state: bool) -> int:
    """States are ``[layers × directions, batch, features]``, whatever the sequences are."""
    in_front = nodes.setting(node, "batch_first") or nodes.setting(node, "batch_sizes")
    return int(is_state or not in_front)


def weight_count(node: Node) -> int:
    """The node's inputs are the sequence, this many weights, and the first states."""
    layers = nodes.setting(node, "num_layers") * (1 + nodes.setting(node, "bidirectional"))
    return int(layers * nodes.setting(node, "weight_stride0"))


def sequence_owners(output: Edge, layout: Layout) -> list[int] | None:
    """The sample that owns each sequence of the batch, by one output of cuDNN's node."""
    node, is_state = output[0], output[1] > 0
    owners = owners_along(layout, tuple(nodes.metadata(output).shape), batch_dim(node, is_state))
    batch_sizes = nodes.setting(node, "batch_sizes")
    return _by_sequence(owners, batch_sizes) if batch_sizes and not is_state else owners


def _by_sequence(row_owners: list[int] | None, batch_sizes: Sequence[int]) -> list[int] | None:
    if row_owners is None:
        return None
    sequences = (sequence for size in batch_sizes for sequence in range(size))
    return sole_owners(batch_sizes[0], zip(sequences, row_owners, strict=True))


@derives("CudnnRnn")
def layers(step: Step) -> Verdict:
    if step.dim != batch_dim(step.node, is_state=step.output > 0):
        return UNKNOWN
    if 1 <= step.slot <= weight_count(step.node):
        return SHARED
    if step.setting("batch_sizes"):
        return UNKNOWN
    return step.to(batch_dim(step.node, is_state=step.slot > 0))


@traces("CudnnRnn")
def layers_by_sequence(step: Step) -> Piece | None:
    owners = sequence_owners((step.node, step.output), step.layout)
    if owners is None or 1 <= step.slot <= weight_count(step.node):
        return None
    if step.slot == 0 and step.setting("batch_sizes"):
        owners = [owner for size in step.setting("batch_sizes") for owner in owners[:size]]
    return Piece(batch_dim(step.node, is_state=step.slot > 0), range(len(owners)), owners)


@traces("PackPaddedSequence")
def packing(step: Step) -> Piece | None:
    batch_sizes = nodes.Saved().read(step.node, "result1").tolist()  # Always on the CPU.
    owners = _by_sequence(owners_along(step.layout, step.shape, 0), batch_sizes)
    if owners is None:
        return None
    return Piece(int(not step.setting("batch_first")), range(len(owners)), owners)

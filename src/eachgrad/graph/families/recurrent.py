"""cuDNN's recurrent layers, and packed sequences.

A packed sequence is ``[rows, features]``: first step 0 of every sequence, longest first, then step
1 of those that have one, and so on. ``batch_sizes`` counts the rows of each step.
"""

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Step, Verdict, derives
from eachgrad.graph.nodes import Node


def batch_dim(node: Node, is_state: bool) -> int:
    """States are ``[layers × directions, batch, features]``, whatever the sequences are."""
    in_front = nodes.setting(node, "batch_first") or nodes.setting(node, "batch_sizes")
    return int(is_state or not in_front)


def weight_count(node: Node) -> int:
    """The node's inputs are the sequence, this many weights, and the first states."""
    layers = nodes.setting(node, "num_layers") * (1 + nodes.setting(node, "bidirectional"))
    return int(layers * nodes.setting(node, "weight_stride0"))


@derives("CudnnRnn")
def layers(step: Step) -> Verdict:
    if step.dim != batch_dim(step.node, is_state=step.output > 0):
        return UNKNOWN
    if 1 <= step.slot <= weight_count(step.node):
        return SHARED
    if step.setting("batch_sizes"):
        return UNKNOWN
    return step.to(batch_dim(step.node, is_state=step.slot > 0))

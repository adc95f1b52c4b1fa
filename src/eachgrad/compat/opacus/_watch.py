"""Seeing the user's loss being made, to find a mean whose divisor follows the batch.

By the time that backward reaches the model's outputs, the loss's nodes have freed their labels.
So the outputs, and what is computed from them down to a scalar, are of a class that sees each call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eachgrad.compat.opacus._divisors import Labels, Rows, is_mean_cross_entropy
from eachgrad.compat.opacus._passes import Tap
from eachgrad.compat.opacus._tensors import distinct_tensors
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Node


class Watched(Tensor):
    """Is a plain tensor for the length of each call, so it computes, prints and saves as one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if not _must_be_one_graph():
                _unwatch_outside_graph(args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = nodes.next_sequence_number()
        watched = _unwatch(args, kwargs)
        try:
            result = func(*args, **kwargs)
        finally:
            for tensor in watched:
                tensor.__class__ = cls
        if nodes.next_sequence_number() != first:
            for tensor in distinct_tensors(result):
                if type(watch(tensor)) is not cls and tensor.ndim == 0:
                    _review(tensor.grad_fn, first)
        return result


def watch(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.ndim and tensor.grad_fn is not None:
        tensor.__class__ = Watched
    return tensor


def _unwatch(*values: Any) -> list[Tensor]:
    watched: list[Tensor] = [t for t in distinct_tensors(values) if type(t) is Watched]
    for tensor in watched:
        tensor.__class__ = Tensor
    return watched


# Compiled code shows no cross-entropy node, and on its first run some operators reject a subclass.
_unwatch_outside_graph = torch.compiler.disable(_unwatch)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _must_be_one_graph() -> bool:
    """Whether ``torch.compile`` is tracing with ``fullgraph=True``."""
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)


def _review(scalar: Node, first: int) -> None:
    """Look at the nodes of one call. A hook costs the engine time, so a plain mean gets none."""
    made = _walk(scalar, lambda node: nodes.sequence_number(node) >= first)
    for node in filter(is_mean_cross_entropy, made):
        above_taps = _walk(node, lambda below: not _is_tap(below))
        edges = {edge for below in above_taps for edge in below.next_functions}
        for tap, index in edges:
            if not (_is_tap(tap) and tap.forward_pass.outputs):
                continue
            records = tap.forward_pass.rows_of(tap.forward_pass.outputs[index])
            # Inside a checkpoint, reading the labels now would run it again.
            if records > 1 and (
                nodes.is_packed(node, "target") or not Labels(node).are_even(records)
            ):
                node.register_hook(partial(_note_shared_divisor, tap, records))


def _note_shared_divisor(
    tap: Node, records: int, grads: Sequence[Tensor | None], incoming: Sequence[Tensor]
) -> None:
    forward_pass, node = tap.forward_pass, nodes.running()
    if grads[0] is None or not (forward_pass.outputs and forward_pass.is_training()):
        return
    labels = Labels(node)
    if labels.are_even(records) or labels.is_undone_by(incoming[0], records):
        return
    dims = forward_pass.record_dims(records)
    rows = Rows({(tap, index): dim for index, dim in dims.items()}, records)
    if len(rows.reached_by(node.next_functions[0], grads[0])) > 1:  # Not one record's own mean.
        forward_pass.shares_divisor = True


def _is_tap(node: Node) -> bool:
    return nodes.function_class(node) is Tap


def _walk(root: Node, passes: Callable[[Node], bool]) -> set[Node]:
    """The nodes from ``root`` down, as far as they pass."""
    found, pending = set(), [root]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and passes(node):
            found.add(node)
            pending += [child for child, _ in node.next_functions]
    return found

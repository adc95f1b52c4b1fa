"""What a trace cannot hold, and why."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.privacy.flow.operation import Operator
from eachgrad.privacy.flow.shadows import is_followable
from eachgrad.privacy.tracing.recording import Untraceable
from eachgrad.privacy.tracing.slots import Slots

# Their results' shapes, or their gradients' layouts, depend on values, though no tag says so.
_BY_VALUES = frozenset({"_pack_padded_sequence", "_grouped_mm", "set", "resize", "resize_as"})
# What these keep for the backward pass depends on autograd's mode.
_FUSED_RECURRENT = frozenset({"mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps"})
_INDEXING = frozenset({"index", "_unsafe_index", "index_put", "_index_put_impl"})
_ALONG = frozenset(
    """gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill
    index_reduce""".split()  # noqa: SIM905
)
_OWN_LAYERS = "eachgrad.nn."  # Their backward passes read nothing but what they saved.


def check_operator(operator: Operator, tensors: Sequence[Tensor]) -> None:
    if operator.returns_numbers:
        raise Untraceable("Python reads a value that the model computed")
    for tensor in tensors:
        if tensor.is_complex() or not is_followable(tensor):
            raise Untraceable("a tensor is sparse, nested or complex")
    if operator.name in _FUSED_RECURRENT:
        raise Untraceable("a fused recurrent layer cannot be compiled")
    is_ragged = operator.decides_shape
    if operator.name in _INDEXING:
        is_ragged &= any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
    if is_ragged or operator.name in _BY_VALUES:
        raise Untraceable("a shape depends on values")


def check_writes(written: Sequence[Tensor], slots: Slots) -> None:
    """Neither the calls nor the graph would show which of a tensor's writes autograd follows."""
    for tensor in written:
        memory = slots.memory(tensor)
        is_alias = memory is not None and memory.has_alias
        if not torch.is_grad_enabled() if tensor.requires_grad else is_alias:
            raise Untraceable("a tensor is changed in place under no_grad, detach() or .data")


def index_ranges(
    operator: Operator, args: Any, kwargs: dict[str, Any]
) -> list[tuple[Tensor, int, int]]:
    """Each index, with its least value and its end.

    Compiled code would count a negative one from the end, and abort the process on a large one.
    """
    name = operator.name
    if name == "embedding":
        return [(args[1], 0, len(args[0]))]
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        x, labels, ignored = args[0], args[1], args[4]
        return [(labels.where(labels != ignored, 0), 0, x.shape[min(1, x.ndim - 1)])]
    if name in _ALONG:
        given = operator.bound(args, kwargs)
        return [(given["index"], 0, args[0].shape[given["dim"]] if args[0].ndim else 1)]
    if name in _INDEXING:
        ranges, dim = [], 0
        for index in args[1]:
            is_mask = index is not None and index.dtype.itemsize == 1
            if index is not None and not is_mask:
                ranges.append((index, -args[0].shape[dim], args[0].shape[dim]))
            dim += index.ndim if is_mask else 1
        return ranges
    return []


def takes_indices(operator: Operator) -> bool:
    name = operator.name
    return name == "embedding" or name.startswith("nll_loss") or name in _ALONG or name in _INDEXING


def shape_of_graph(losses: Tensor, slots: Slots) -> Hashable:
    """What the calls do not show: ``no_grad``, ``detach``, frozen layers and custom Functions."""
    order: list[Any] = [losses.grad_fn]
    shape: list[Any] = []
    numbers: dict[Any, int] = {None: -1, losses.grad_fn: 0}
    for node in filter(None, order):  # It grows.
        if nodes.is_custom(node):
            function = nodes.function_class(node) or type(node)
            if not function.__module__.startswith(_OWN_LAYERS):
                raise Untraceable(f"{function.__name__} has a backward pass in Python")
        leaf = getattr(node, "variable", None)
        if leaf is not None and nodes.has_tensor_hooks(leaf):
            raise Untraceable("a parameter has a gradient hook")
        shape.append((type(node), None if leaf is None else slots.find(leaf)))
        for child, output in node.next_functions:
            if child not in numbers:
                numbers[child] = len(order)
                order.append(child)
            shape.append((numbers[child], output))
    return tuple(shape)

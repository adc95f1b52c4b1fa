"""Nodes of the shared region through which a form stays factored: views, casts and the like."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import TypeAlias

from torch import Tensor

from eachgrad.forms import Form, Move, Piece, Reorder, Reshape, Rows, Standardised, move
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Shape
from eachgrad.rules.broadcast import times

Carry: TypeAlias = Callable[[Form], Form]

_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone"}
_LARGEST_LOOK_UP = 2**21  # Values. A larger one is a weight, whose gradients must stay in chunks.
_SPLITS = {"Split", "SplitWithSizes", "UnsafeSplit", "UnsafeSplitWithSizes"}


def find_carry(output: Edge, slot: int) -> Carry | None:
    """What turns a form at ``output`` into the form at one of its node's inputs, if anything."""
    after, before = nodes.metadata(output), nodes.metadata(output[0].next_functions[slot])
    if before.device != after.device or before.dtype.is_complex or after.dtype.is_complex:
        return None
    try:
        if (how := _move(output, tuple(before.shape))) is not None:
            return partial(move, how=how)
        if nodes.operation(output[0]) == "NativeLayerNorm":
            return _standardisation(output)
        if nodes.operation(output[0]) == "Embedding":
            return _look_up(output, before.shape[0])
        factor = _factor(output, slot) if tuple(before.shape) == tuple(after.shape) else None
    except AttributeError:
        return None  # This torch release saves something else in this node.
    return None if factor is None else partial(times, factor=factor)


def _move(edge: Edge, shape: Shape) -> Move | None:
    node, output = edge
    operation = nodes.operation(node)
    dims = list(range(len(shape)))
    if operation in _RESHAPES or operation == "ToCopy":
        return Reshape(shape)
    if operation == "Expand" and prod(nodes.metadata(edge).shape) == prod(shape):
        return Reshape(shape)
    if operation == "T":
        return Reorder(shape, tuple(reversed(dims)))
    if operation == "Permute":
        return Reorder(shape, tuple(dims[dim] for dim in nodes.setting(node, "dims")))
    if operation == "Transpose" and shape:
        first, second = nodes.setting(node, "dim0"), nodes.setting(node, "dim1")
        dims[first], dims[second] = dims[second], dims[first]
        return Reorder(shape, tuple(dims))
    if operation not in {"Slice", "Select", "Unbind", *_SPLITS}:
        return None
    dim = dims[nodes.setting(node, "dim")]
    indices = range(shape[dim])
    if operation == "Slice":
        indices = indices[slice(*(nodes.setting(node, name) for name in ("start", "end", "step")))]
    elif operation in _SPLITS:
        sizes = [nodes.metadata((node, piece)).shape[dim] for piece in range(output + 1)]
        indices = range(sum(sizes[:-1]), sum(sizes))
    else:
        index = indices[nodes.setting(node, "index")] if operation == "Select" else output
        indices = range(index, index + 1)
    return Piece(shape, dim, indices)


def _standardisation(edge: Edge) -> Carry | None:
    """``layer_norm`` of a weight, without a scale or shift of its own."""
    node, saved = edge[0], nodes.Saved()
    meta = nodes.metadata(edge)
    if edge[1] or nodes.is_packed(node, "input") or meta.dtype.itemsize < 4 or not prod(meta.shape):
        return None
    if saved.read(node, "weight") is not None or saved.read(node, "bias") is not None:
        return None
    mean, inverse = (saved.read(node, name).reshape(-1, 1) for name in ("result1", "result2"))
    unit = (saved.read(node, "input").reshape(len(mean), -1) - mean).mul_(inverse)
    return partial(Standardised, unit=unit, inverse=inverse)


def _look_up(edge: Edge, table_rows: int) -> Carry | None:
    """Rows that all samples read, such as those of their positions."""
    node, shape = edge[0], nodes.metadata(edge).shape
    is_plain = not (nodes.is_packed(node, "indices") or nodes.setting(node, "scale_grad_by_freq"))
    if not (is_plain and 0 < prod(shape) <= _LARGEST_LOOK_UP):
        return None
    indices = nodes.Saved().read(node, "indices").reshape(1, -1).long()
    padding = nodes.setting(node, "padding_idx")

    def carry(form: Form) -> Form:
        values = form.dense().reshape(form.count, -1, shape[-1])
        if padding >= 0:
            values = values.masked_fill((indices == padding)[..., None], 0)
        return Rows(indices.expand(form.count, -1), values, table_rows)

    return carry


def _factor(edge: Edge, slot: int) -> float | None:
    """The constant by which the node multiplies its input, as in ``weight * gain``."""
    node = edge[0]
    name = nodes.name(node)
    if name in ("AddBackward0", "SubBackward0"):
        sign = -1 if name == "SubBackward0" else 1
        return sign * nodes.setting(node, "alpha") if slot else 1
    if name == "CopyBackwards":  # As autocast gives cuDNN a recurrent layer's weights.
        return 1 if slot else None
    if name == "NegBackward0":
        return -1
    if name in ("MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1"):
        if slot and name.startswith("Div"):
            return None
        other = nodes.Saved().read(node, "self" if slot else "other")
        # A Python number is saved as a tensor on the CPU, so reading it waits for no device.
        if isinstance(other, Tensor) and (other.numel() > 1 or other.device.type != "cpu"):
            return None
        if name.startswith("Mul"):
            return float(other)
        return 1 / float(other) if float(other) else None
    return None

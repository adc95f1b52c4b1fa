"""GroupNorms that are one operator already: the standard's two versions, and Microsoft's."""

import numpy as np
import onnx_ir as ir

from eachgrad.errors import InvalidArgument
from eachgrad.export.editing import Names, Splice, attribute, operand, optional_operand
from eachgrad.export.facts import GraphFacts
from eachgrad.export.forms import MICROSOFT, MICROSOFT_SKIP, PER_CHANNEL_OPSET, PER_GROUP, STANDARD
from eachgrad.export.fusion.decomposed import channels_first, replace_channels_last


def replace_standard(node: ir.Node, opset: int, facts: GraphFacts, names: Names) -> None:
    """Mark a GroupNormalization, whose scale is per group in version 18 and per channel after.

    Where sizes are known they decide, since ``onnx.version_converter`` changes the version and
    leaves the scale as it was.
    """
    x, scale, bias = operand(node, 0), optional_operand(node, 1), optional_operand(node, 2)
    groups, channels, length = _groups(node, "num_groups"), facts.size(x, 1), facts.size(scale, 0)
    _check_sizes(node, groups, channels, length)
    per_group = opset < PER_CHANNEL_OPSET
    if length is not None and length != groups:
        per_group = False
    elif length is not None and channels not in (None, length):
        per_group = True
    splice, dtype = Splice(node, names), _dtype(node)
    if per_group:
        scale, bias = (_repeat(splice, facts, operand(node, i), x, dtype) for i in (1, 2))
    result = splice.marker(
        x,
        scale,
        bias,
        groups=groups,
        epsilon=attribute(node, "epsilon", 1e-5),
        dtype=dtype,
        found=PER_GROUP if per_group else STANDARD,
    )
    splice.replace(node.outputs[0], result)


def replace_microsoft(node: ir.Node, facts: GraphFacts, names: Names) -> None:
    """Mark a com.microsoft.GroupNorm: rank 4, channels last by default, with an optional SiLU.

    A SkipGroupNorm first adds a skip connection and a bias, and may also return that sum.
    """
    x, splice, dtype = operand(node, 0), Splice(node, names), _dtype(node)
    groups, last = _groups(node, "groups"), attribute(node, "channels_last", 1)
    _check_sizes(node, groups, facts.size(x, -1 if last else 1), facts.size(operand(node, 1), 0))
    if adds := node.op_type == "SkipGroupNorm":
        x = _with_skip(node, facts, splice, last)
        if len(node.outputs) > 1 and node.outputs[1].name:
            splice.replace(node.outputs[1], x)
    scale, bias = (_retype(splice, facts, operand(node, i), dtype) for i in (1, 2))
    result = splice.marker(
        splice.transpose(x, channels_first(4)) if last else x,
        scale,
        bias,
        groups=groups,
        epsilon=attribute(node, "epsilon", 1e-5),
        dtype=dtype,
        found=MICROSOFT_SKIP if adds else MICROSOFT,
    )
    if attribute(node, "activation", 0):
        result = splice.op("Mul", result, splice.op("Sigmoid", result))
    if last:
        replace_channels_last(splice, node.outputs[0], result, 4)
    else:
        splice.replace(node.outputs[0], result)


def _with_skip(node: ir.Node, facts: GraphFacts, splice: Splice, last: bool) -> ir.Value:
    x, skip, bias = operand(node, 0), operand(node, 3), optional_operand(node, 4)
    dims = facts.dims(skip)
    if dims is not None and len(dims) == 2:  # [N, C]
        skip = splice.op("Unsqueeze", skip, splice.ints("axes", [1, 2] if last else [2, 3]))
    elif dims is None:
        # Another of these operators may have made it, past which ONNX infers no shape.
        padding = splice.op(
            "Sub", splice.ints("rank", [4]), splice.op("Size", splice.op("Shape", skip))
        )
        ones = splice.op("Expand", splice.ints("one", [1]), padding)
        cut = 1 if last else 2
        parts = splice.op("Shape", skip, end=cut), ones, splice.op("Shape", skip, start=cut)
        skip = splice.op("Reshape", skip, splice.op("Concat", *parts, axis=0))
    if bias is not None:
        along = bias if last else splice.op("Unsqueeze", bias, splice.ints("axes", [1, 2]))
        skip = splice.op("Add", skip, along)
    total = splice.op("Add", x, skip)
    total.dtype, total.shape = _dtype(node), x.shape
    return total


def _groups(node: ir.Node, name: str) -> int:
    groups = attribute(node, name)
    if not isinstance(groups, int) or groups < 1:
        raise _malformed(node, f"its {name} is {groups}")
    return groups


def _check_sizes(node: ir.Node, groups: int, channels: int | None, length: int | None) -> None:
    if (channels or length or groups) % groups:
        raise _malformed(node, f"{groups} groups do not divide {channels or length} channels")
    if channels is not None and length not in (None, groups, channels):
        raise _malformed(node, f"it has {length} scales for {channels} channels")


def _dtype(node: ir.Node) -> ir.DataType:
    for value in (node.inputs[0], node.outputs[0], optional_operand(node, 1)):
        if value is not None and value.dtype is not None:
            return value.dtype
    raise _malformed(node, "the type of its input is unknown")


def _malformed(node: ir.Node, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"{node.op_type} node {node.name!r} is malformed: {reason}. Export the model again."
    )


def _retype(splice: Splice, facts: GraphFacts, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    array = facts.constant(value)
    if array is None or value.dtype == dtype:
        return splice.cast(value, dtype)
    return splice.constant("affine", array, dtype)


def _repeat(
    splice: Splice, facts: GraphFacts, per_group: ir.Value, x: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """Repeat each group's entry for each of the group's channels."""
    array, channels = facts.constant(per_group), facts.size(x, 1)
    if array is not None and channels is not None:
        return splice.constant("affine", np.repeat(array, channels // array.size), dtype)
    times = splice.op("Div", splice.op("Shape", x, start=1, end=2), splice.op("Shape", per_group))
    column = splice.op("Unsqueeze", per_group, splice.ints("axes", [1]))
    return splice.op("Reshape", splice.op("Expand", column, times), splice.ints("flat", [-1]))

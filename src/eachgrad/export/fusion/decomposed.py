"""What the decomposed forms share: a Reshape into groups, a Reshape back, and an affine map.

Reshape keeps the order of elements. So if the second Reshape keeps the batch size, and the groups
divide its channels, then the whole is a GroupNorm of the input in that second shape.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eachgrad.export.editing import (
    Array,
    Names,
    Splice,
    attribute,
    is_op,
    made_by,
    operand,
    sole_user,
    undoes,
)
from eachgrad.export.facts import GraphFacts

Parameter = Array | ir.Value | None  # one entry per channel or per group, or one for all

USED_ELSEWHERE = "one of its intermediate values is used elsewhere"


class NearMiss(Exception):
    """The nodes look like a GroupNorm, but cannot be replaced by one. The message says why."""


@dataclass(frozen=True)
class Decomposed:
    form: str
    name: str | None
    opening: ir.Node  # the Reshape into groups
    closing: ir.Node  # the Reshape back
    groups: int
    epsilon: float
    scale: Array | ir.Value  # applied between the two
    bias: Array | ir.Value
    channels_last: bool = False


def channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def fuse_decomposed(found: Decomposed, facts: GraphFacts, names: Names) -> None:
    x, grouped = operand(found.opening, 0), found.opening.outputs[0]
    restored = found.closing.outputs[0]
    dims, dtype = facts.dims(restored), restored.dtype
    if dims is None or len(dims) < 2 or dtype is None:
        raise NearMiss("the rank or type of its result is unknown")
    if not facts.same_size(grouped, restored, 0):
        raise NearMiss("its groups may not keep to one sample each")
    rank = len(dims)
    axis = rank - 1 if found.channels_last else 1

    scale: Parameter = found.scale
    bias: Parameter = found.bias
    result, channels = restored, facts.size(restored, axis)
    if _is_all(found.scale, 1) and _is_all(found.bias, 0):
        affine = _Affine(facts, restored, rank, axis)
        result, scale, bias, channels = affine.result, affine.scale, affine.bias, affine.channels
    if channels is None or channels % found.groups:
        raise NearMiss(f"its {found.groups} groups are not known to divide the channels")
    _require_private(grouped, result)

    last = result.producer()
    assert last is not None
    splice = Splice(last, names, found.name)
    while not facts.same_shape(x, restored) and (earlier := made_by(x, "Reshape")):
        x = operand(earlier, 0)
    if not facts.same_shape(x, restored):
        allow_zero = attribute(found.closing, "allowzero", 0)
        x = splice.op("Reshape", grouped, operand(found.closing, 1), allowzero=allow_zero)
        x.type, x.shape = restored.type, restored.shape
    normalised = splice.marker(
        x if axis == 1 else splice.transpose(x, channels_first(rank)),
        _per_channel(splice, facts, "scale", 1.0 if scale is None else scale, channels, dtype),
        _per_channel(splice, facts, "bias", 0.0 if bias is None else bias, channels, dtype),
        groups=found.groups,
        epsilon=found.epsilon,
        dtype=dtype,
        found=found.form,
    )
    if axis == 1:
        splice.replace(result, normalised)
    else:
        replace_channels_last(splice, result, normalised, rank)


def _is_all(parameter: Array | ir.Value, number: int) -> bool:
    return not isinstance(parameter, ir.Value) and bool((parameter == number).all())


def replace_channels_last(splice: Splice, old: ir.Value, new: ir.Value, rank: int) -> None:
    """Replace a channels-last value by a channels-first one, without transposing to and fro."""
    order = [0, *range(2, rank), 1]
    for user in old.consumers():
        if is_op(user, "Transpose") and undoes(user, order):
            for use in user.outputs[0].uses():
                use.node.replace_input_with(use.idx, new)
    splice.replace(old, splice.op("Transpose", new, perm=order))


class _Affine:
    """The scale and bias that follow a normalised value, as Mul and Add or as one batch norm."""

    def __init__(self, facts: GraphFacts, normalised: ir.Value, rank: int, axis: int) -> None:
        self._facts, self._rank, self._axis = facts, rank, axis
        self.result, self.channels = normalised, facts.size(normalised, axis)
        self.scale: Parameter = None
        self.bias: Parameter = None
        if not self._take_batch_norm():
            self.scale = self._take("Mul", expected=True)
            self.bias = self._take("Add", expected=self.scale is not None)

    def _take_batch_norm(self) -> bool:
        node = sole_user(self.result)
        if node is None or not is_op(node, "BatchNormalization") or self._axis != 1:
            return False
        scale, bias, mean, variance = map(self._facts.constant, node.inputs[1:])
        if scale is None or bias is None or mean is None or variance is None:
            return False
        if attribute(node, "training_mode", 0) or attribute(node, "epsilon", 1e-5):
            return False
        if mean.any() or (variance != 1).any():
            return False
        self.result, self.scale, self.bias, self.channels = node.outputs[0], scale, bias, scale.size
        return True

    def _take(self, op_type: str, *, expected: bool) -> Parameter:
        """Absorb the next step. If it is ``expected``, one that nearly fits is a near miss."""
        for node, index in self.result.uses():
            if not is_op(node, op_type):
                continue
            other = operand(node, 1 - index)
            array, length = self._facts.constant(other), self._length(other)
            # A computed factor, such as a conditioning vector, is no part of the layer.
            stored = array is not None or (length != 1 and origin(other).is_initializer())
            if stored and length is not None and node is sole_user(self.result):
                self.result = node.outputs[0]
                self.channels = self.channels or (length if length > 1 else None)
                return other if array is None else array.ravel()
            if expected and array is not None and array.size > 1:
                if length is not None:
                    raise NearMiss(USED_ELSEWHERE)
                raise NearMiss(f"the {op_type} after it does not run along the channels")
        return None

    def _length(self, parameter: ir.Value) -> int | None:
        """How many entries it has, if it is one number or runs along the channels alone."""
        array = self._facts.constant(parameter)
        dims = self._facts.dims(parameter) if array is None else array.shape
        if dims is None or len(dims) > self._rank:
            return None
        sizes = [1] * (self._rank - len(dims)) + list(dims)
        length = sizes.pop(self._axis)
        if any(size != 1 for size in sizes) or not getattr(length, "is_Integer", True):
            return None
        return int(length) if length == 1 or self.channels in (None, length) else None


def origin(value: ir.Value) -> ir.Value:
    """The value of which this one is merely another shape or type."""
    while view := made_by(value, "Unsqueeze", "Reshape", "Identity", "Cast", "CastLike"):
        value = operand(view, 0)
    return value


def _per_channel(
    splice: Splice,
    facts: GraphFacts,
    label: str,
    data: Array | ir.Value | float,
    channels: int,
    dtype: ir.DataType,
) -> ir.Value:
    if isinstance(data, ir.Value):
        if (size := math.prod(facts.dims(data) or [channels])) != channels:  # One for each group.
            column = splice.op("Reshape", data, splice.ints("column", [-1, 1]))
            data = splice.op("Expand", column, splice.ints("times", [channels // int(size)]))
        return splice.op("Reshape", data, splice.ints("channels", [channels]))
    return splice.constant(label, np.repeat(data, channels // np.size(data)), dtype)


def _require_private(grouped: ir.Value, result: ir.Value) -> None:
    """Raise unless everything computed from ``grouped`` leaves through ``result`` alone."""
    pending, seen = [grouped], {grouped, result}
    while pending:
        value = pending.pop()
        if value.is_graph_output() or value.graph is not result.graph:
            raise NearMiss(USED_ELSEWHERE)
        outputs = {output for node in value.consumers() for output in node.outputs}
        pending += outputs - seen
        seen |= outputs

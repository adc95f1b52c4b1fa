"""Turning each marker into the form that a target runs best."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from eachgrad.export.draws import seed_apart
from eachgrad.export.editing import Names, Splice, attribute, markers, operand, optional_operand
from eachgrad.export.facts import GraphFacts
from eachgrad.export.forms import CENTRED, INSTANCE, PER_CHANNEL_OPSET, STANDARD
from eachgrad.export.report import Layer

# The centred form subtracts the mean of a group's first elements. Any number near the group's mean
# would do, and this one costs no pass over the tensor.
_CENTRING_ELEMENTS = 64


def describe(model: ir.Model) -> list[Layer]:
    """The marked layers, in the forms in which they were found."""
    facts = GraphFacts()
    return [_layer(marker, facts, attribute(marker, "found")) for marker in markers(model)]


def lower(model: ir.Model, target: str) -> list[Layer]:
    facts, names, layers = GraphFacts(), Names(model), []
    opset = model.opset_imports[""]
    for marker in markers(model):
        norm = _Norm(marker, facts, Splice(marker, names, attribute(marker, "layer")), opset)
        form = norm.form(target)
        layers.append(_layer(marker, facts, form))
        result = norm.standard() if form == STANDARD else norm.instance(centred=form == CENTRED)
        norm.splice.replace(marker.outputs[0], result)
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)
    if target == "openvino":
        seed_apart(model)
    return layers


def _channels(marker: ir.Node, facts: GraphFacts) -> int | None:
    return facts.size(operand(marker, 0), 1) or facts.size(optional_operand(marker, 1), 0)


def _layer(marker: ir.Node, facts: GraphFacts, form: str) -> Layer:
    name, groups, epsilon, found = (
        attribute(marker, key) for key in ("layer", "num_groups", "epsilon", "found")
    )
    return Layer(name, groups, _channels(marker, facts), epsilon, found, form)


class _Norm:
    def __init__(self, marker: ir.Node, facts: GraphFacts, splice: Splice, opset: int) -> None:
        self.facts, self.splice, self.opset = facts, splice, opset
        self.x = operand(marker, 0)
        self.scale, self.bias = optional_operand(marker, 1), optional_operand(marker, 2)
        self.groups, self.epsilon = attribute(marker, "num_groups"), attribute(marker, "epsilon")
        self.dtype = ir.DataType(attribute(marker, "dtype"))
        # Statistics are taken in float32 or wider.
        self.wide = self.dtype if self.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        self.channels = _channels(marker, facts)
        dims = facts.dims(self.x)
        self.rank = None if dims is None else len(dims)

    def form(self, target: str) -> str:
        if target == "onnxruntime":
            return CENTRED
        if self.opset < PER_CHANNEL_OPSET:
            return INSTANCE
        if target == "tensorrt":
            # Its importer needs rank 3 or more, and takes one group for an instance norm.
            given = [value for value in (self.scale, self.bias) if value is not None]
            constant = self.channels and all(self.facts.constant(v) is not None for v in given)
            if self.groups == 1 or self.rank in (None, 2) or not constant:
                return INSTANCE
        return STANDARD

    def standard(self) -> ir.Value:
        stash = {} if self.wide == ir.DataType.FLOAT else {"stash_type": int(self.wide)}
        # OpenVINO cannot run the operator at rank 2, so there it gets a last axis of size one.
        last = self.splice.ints("axes", [2]) if self.rank == 2 else None
        y = self.splice.op(
            "GroupNormalization",
            self.x if last is None else self.splice.op("Unsqueeze", self.x, last),
            self._parameter("scale", self.scale, 1),
            self._parameter("bias", self.bias, 0),
            num_groups=self.groups,
            epsilon=self.epsilon,
            domain="",
            **stash,
        )
        return y if last is None else self.splice.op("Squeeze", y, last)

    def _parameter(self, label: str, value: ir.Value | None, default: int) -> ir.Value:
        """One entry per channel, as an initializer where that is possible."""
        splice = self.splice
        if value is not None:
            array = self.facts.constant(value)
            if array is None or value.is_initializer():
                return value
            return splice.constant(label, array, self.dtype)
        if self.channels is not None:
            return splice.constant(label, np.full(self.channels, default), self.dtype)
        channels = splice.op("Shape", self.x, start=1, end=2)
        return splice.op("Expand", splice.constant(label, [default], self.dtype), channels)

    def instance(self, *, centred: bool) -> ir.Value:
        splice, groups = self.splice, self.groups
        scale, bias = self._unless_all(self.scale, 1), self._unless_all(self.bias, 0)
        own_scale = splice.constant("ones", np.ones(groups), self.wide)
        own_bias = splice.constant("zeros", np.zeros(groups), self.wide)
        if centred and self.channels == groups and self.dtype == self.wide:
            # With one channel to a group, the instance norm can apply the affine map itself.
            own_scale, own_bias, scale, bias = scale or own_scale, bias or own_bias, None, None

        y = splice.op("Reshape", self.x, splice.ints("grouped_shape", [0, groups, -1]))
        if self.dtype != self.wide:
            y = splice.cast(y, self.wide)
        if centred:
            y = self._centre(y)
        y = splice.op("InstanceNormalization", y, own_scale, own_bias, epsilon=self.epsilon)
        if self.dtype != self.wide:
            y = splice.cast(y, self.dtype)
        y = splice.op("Reshape", y, splice.op("Shape", self.x))
        if scale is None and bias is None:
            return y
        if self.rank is None or (centred and self.channels is not None):
            return self._affine_as_batch_norm(y)
        for op_type, label, value in (("Mul", "scale", scale), ("Add", "bias", bias)):
            if value is not None:
                y = splice.op(op_type, y, self._along_channels(label, value, self.rank))
        return y

    def _unless_all(self, value: ir.Value | None, neutral: int) -> ir.Value | None:
        array = self.facts.constant(value)
        return None if array is not None and (array == neutral).all() else value

    def _centre(self, grouped: ir.Value) -> ir.Value:
        """Bring each group's mean near zero, where a float32 sum of many elements is accurate."""
        splice = self.splice
        start, end = splice.ints("start", [0]), splice.ints("end", [_CENTRING_ELEMENTS])
        axes = splice.ints("axes", [2])
        head = splice.op("Slice", grouped, start, end, axes)
        if self.opset < 18:
            return splice.op("Sub", grouped, splice.op("ReduceMean", head, axes=[2]))
        return splice.op("Sub", grouped, splice.op("ReduceMean", head, axes))

    def _affine_as_batch_norm(self, y: ir.Value) -> ir.Value:
        """One pass in place of two, which pays for the centring. It works at any rank."""
        return self.splice.op(
            "BatchNormalization",
            y,
            self._parameter("scale", self.scale, 1),
            self._parameter("bias", self.bias, 0),
            self._parameter("mean", None, 0),
            self._parameter("variance", None, 1),
            epsilon=0.0,
        )

    def _along_channels(self, label: str, value: ir.Value, rank: int) -> ir.Value:
        shape, array = [-1] + [1] * (rank - 2), self.facts.constant(value)
        if array is None:
            return self.splice.op("Reshape", value, self.splice.ints(f"{label}_shape", shape))
        return self.splice.constant(label, array.reshape(shape), self.dtype)

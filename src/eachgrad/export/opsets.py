"""Moving a model to another opset.

Upwards is the libraries' work. Downwards they lack Resize, Pad, Split and Gelu, among others, and
leave attributes behind. But from opset 17 on, an operator's new version nearly always just adds
types, attributes or inputs, so a node that uses none of them is valid as it stands.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass
from onnxscript import version_converter

from eachgrad.errors import EachgradError
from eachgrad.export.editing import (
    Names,
    Splice,
    attribute,
    is_op,
    operand,
    optional_operand,
)
from eachgrad.export.facts import GraphFacts
from eachgrad.export.inference import infer_types, without_weights
from eachgrad.export.storage import locate_external_data, summary

_EXPANSION_DOMAIN = "eachgrad.expanded"
_ONNXSCRIPT_OPSETS = range(18, 26)

# (operator, attribute, value): the opset that first allowed the value
_NEWER_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", v): 18 for op in ("ScatterND", "ScatterElements") for v in ("max", "min")},
}


class _Inexpressible(Exception):
    """The node uses something that the older opset lacks."""


def set_opset(model: ir.Model, opset: int) -> None:
    current = model.opset_imports[""]
    if opset == current:
        return
    if opset > current:
        _move_up(model, opset)
    else:
        _move_down(model, opset)
    model.opset_imports[""] = opset
    for node in model.graph.all_nodes():
        node.version = None
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = needed if opset < current else max(needed, model.ir_version)


def _round_as_opset_10(node: ir.Node, facts: GraphFacts, splice: Splice) -> None:
    """Runtimes round a nearest Resize of opset 10 up along the axes that it shrinks.

    ONNX's converter rounds down along all, so those axes get a Resize of their own.
    """
    x, scales = operand(node, 0), operand(node, 2)
    if (known := facts.constant(scales)) is not None and (known >= 1).all():
        return
    one = splice.constant("one", [1], ir.DataType.FLOAT)
    shrinking, growing = (
        splice.op(kind, scales, one)
        if known is None
        else splice.constant("scales", limit(known, 1), ir.DataType.FLOAT)
        for kind, limit in (("Min", np.minimum), ("Max", np.maximum))
    )
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
    node.replace_input_with(0, splice.op("Resize", x, None, shrinking, domain="", **rounding))
    node.replace_input_with(2, growing)


def _move_up(model: ir.Model, opset: int) -> None:
    current = model.opset_imports[""]
    try:
        if current in _ONNXSCRIPT_OPSETS and opset in _ONNXSCRIPT_OPSETS:
            version_converter.convert_version(model, opset)
        else:
            _move_up_with_onnx(model, opset)
    except Exception as error:
        raise EachgradError(
            f"Cannot move the model from opset {current} to {opset}: {summary(error)}. "
            f"Export it again at opset {opset}."
        ) from error
    NameFixPass()(model)
    if current == 10:
        facts, names = GraphFacts(), Names(model)
        for node in list(model.graph.all_nodes()):
            if is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest":
                _round_as_opset_10(node, facts, Splice(node, names))


def _move_up_with_onnx(model: ir.Model, opset: int) -> None:
    old = model.graph
    graph = ir.from_proto(
        onnx.version_converter.convert_version(without_weights(model), opset)
    ).graph
    inputs = {value.name for value in old.inputs}
    for value in list(graph.inputs):
        if value.name in old.initializers and not value.is_initializer():
            value.const_value = old.initializers[str(value.name)].const_value
            graph.register_initializer(value)
        if value.name not in inputs:
            graph.inputs.remove(value)
    for output, original in zip(graph.outputs, old.outputs, strict=True):
        output.shape = original.shape or output.shape
    graph.metadata_props.update(old.metadata_props)
    model.graph = graph
    locate_external_data(model)


def _move_down(model: ir.Model, opset: int) -> None:
    while newer := [n for n in _standard_nodes(model) if not onnx.defs.has(n.op_type, opset)]:
        for number, node in enumerate(newer):
            _call_definition(model, node, f"{node.op_type}_{number}", opset)
        InlinePass()(model)
        NameFixPass()(model)
        infer_types(model)
    current, facts, names = model.opset_imports[""], GraphFacts(), Names(model)
    for node in _standard_nodes(model):
        newest = onnx.defs.get_schema(node.op_type, current)
        oldest = onnx.defs.get_schema(node.op_type, opset)
        if newest.since_version == oldest.since_version:
            continue
        try:
            changed, adapt = _ADAPTERS.get(node.op_type, (0, None))
            if adapt is not None and opset < changed <= current:
                adapt(node, facts, Splice(node, names))
            _trim(node, newest, oldest, opset)
        except _Inexpressible as reason:
            raise _refusal(node, opset, str(reason)) from None
    RemoveUnusedNodesPass()(model)


def _standard_nodes(model: ir.Model) -> list[ir.Node]:
    """Operators in the standard domain that the standard does not know are left to the checker."""
    nodes = model.graph.all_nodes()
    current = model.opset_imports[""]
    return [node for node in nodes if node.domain == "" and onnx.defs.has(node.op_type, current)]


def _refusal(node: ir.Node, opset: int, reason: str) -> EachgradError:
    return EachgradError(
        f"{node.op_type} node {node.name!r} cannot be written in opset {opset}: {reason}. "
        "Choose a higher opset."
    )


def _call_definition(model: ir.Model, node: ir.Node, name: str, opset: int) -> None:
    """Make the node a call of the function by which the standard defines its operator."""
    schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
    for key, declared in schema.attributes.items():
        if key not in node.attributes and declared.default_value.type:
            node.attributes[key] = ir.serde.deserialize_attribute(declared.default_value)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function(  # type: ignore[attr-defined]
            ir.to_proto(node).SerializeToString(), types
        )
        proto = onnx.FunctionProto.FromString(body)
    else:
        proto = schema.function_body if schema.has_function else onnx.FunctionProto()  # type: ignore[attr-defined]
    if not proto.node:
        raise _refusal(node, opset, "the operator came later")
    proto.name, proto.domain = name, _EXPANSION_DOMAIN
    del proto.opset_import[:]
    proto.opset_import.append(onnx.helper.make_opsetid("", model.opset_imports[""]))
    function = ir.serde.deserialize_function(proto)
    model.functions[function.identifier()] = function
    node.domain, node.op_type = _EXPANSION_DOMAIN, name


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type


def _trim(
    node: ir.Node, newest: onnx.defs.OpSchema, oldest: onnx.defs.OpSchema, opset: int
) -> None:
    """Drop the attributes and inputs that the old version lacks, if they change nothing."""
    for name, given in list(node.attributes.items()):
        if _NEWER_VALUES.get((node.op_type, name, str(given.value)), 0) > opset:
            raise _Inexpressible(f"{name}={given.value!r} came later")
        if name not in oldest.attributes and name in newest.attributes:
            default = newest.attributes[name].default_value
            if not default.type or ir.serde.deserialize_attribute(default).value != given.value:
                raise _Inexpressible(f"its attribute {name} came later")
            del node.attributes[name]
    for index in range(oldest.max_input, len(node.inputs)):
        if node.inputs[index] is not None:
            raise _Inexpressible(f"its input {newest.inputs[index].name} came later")
    node.resize_inputs(min(len(node.inputs), oldest.max_input))


def _take_constant(node: ir.Node, index: int, facts: GraphFacts) -> list[int] | None:
    """Disconnect an optional input, and return its contents."""
    value = optional_operand(node, index)
    if value is None:
        return None
    array = facts.constant(value)
    if array is None:
        raise _Inexpressible(f"its input {value.name!r} is not constant")
    node.replace_input_with(index, None)
    return [int(entry) for entry in array.flat]


def _rank(value: ir.Value, facts: GraphFacts) -> int:
    dims = facts.dims(value)
    if dims is None:
        raise _Inexpressible("the rank of its input is unknown")
    return len(dims)


def _reduction(node: ir.Node, facts: GraphFacts, _: Splice) -> None:
    if axes := _take_constant(node, 1, facts):
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)
        node.attributes.pop("noop_with_empty_axes", None)


def _split(node: ir.Node, facts: GraphFacts, splice: Splice) -> None:
    """Before opset 18, parts were equal or had their sizes given. Now the last may be short."""
    parts = attribute(node, "num_outputs")
    if parts is None:
        return
    del node.attributes["num_outputs"]
    x, axis = operand(node, 0), attribute(node, "axis", 0)
    if (size := facts.size(x, axis)) is not None:
        each = -(-size // parts)
        sizes = splice.ints("sizes", [each] * (parts - 1) + [size - each * (parts - 1)])
    else:
        total = splice.op("Gather", splice.op("Shape", x), splice.ints("axis", [axis]))
        others = splice.ints("others", [parts - 1])
        part = splice.op("Div", splice.op("Add", total, others), splice.ints("parts", [parts]))
        last = splice.op("Sub", total, splice.op("Mul", part, others))
        sizes = splice.op("Concat", *[part] * (parts - 1), last, axis=0)
    node.resize_inputs(2)
    node.replace_input_with(1, sizes)


def _pad(node: ir.Node, facts: GraphFacts, splice: Splice) -> None:
    if (axes := _take_constant(node, 3, facts)) is not None:
        pads = np.zeros((2, _rank(operand(node, 0), facts)), np.int64)
        pads[:, axes] = np.reshape(_take_constant(node, 1, facts) or [], (2, -1))
        node.replace_input_with(1, splice.ints("pads", pads.ravel().tolist()))


def _grid_sample(node: ir.Node, facts: GraphFacts, _: Splice) -> None:
    if _rank(operand(node, 0), facts) != 4:
        raise _Inexpressible("only two spatial axes were allowed")
    mode = attribute(node, "mode", "linear")
    node.attributes["mode"] = ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}")


def _fourier(node: ir.Node, facts: GraphFacts, _: Splice) -> None:
    (axis,) = _take_constant(node, 2, facts) or [-2]
    node.attributes["axis"] = ir.AttrInt64("axis", axis % _rank(operand(node, 0), facts))


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# operator: the opset that changed its meaning or signature, and how to undo that
_ADAPTERS: dict[str, tuple[int, Callable[[ir.Node, GraphFacts, Splice], None]]] = {
    **{f"Reduce{kind}": (18, _reduction) for kind in _REDUCTIONS},
    "DFT": (20, _fourier),
    "GridSample": (20, _grid_sample),
    "Pad": (18, _pad),
    "Split": (18, _split),
}

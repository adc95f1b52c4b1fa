"""What TensorRT's ONNX importer is documented to lack, by NVIDIA's onnx-tensorrt at 10.15."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from eachgrad.export.editing import attribute, is_op

_NEWEST_OPSET = 24
_MOST_DIMENSIONS = 8
_RESIZES = {
    "mode": ("nearest", "linear"),
    "coordinate_transformation_mode": (
        *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
        *("asymmetric", "align_corners"),
    ),
    "antialias": (0,),
    "keep_aspect_ratio_policy": ("stretch",),
}


def tensorrt_notes(model: ir.Model) -> list[str]:
    """Notes, not errors: a later release may lift a limit, and the parser is loud about them."""
    opset, notes = model.opset_imports[""], []
    if opset > _NEWEST_OPSET:
        notes.append(
            f"TensorRT 10.15 reads opsets up to {_NEWEST_OPSET}, and this file has {opset}. "
            f"If yours refuses it, write opset {_NEWEST_OPSET}."
        )
    found = [(problem, node) for node in model.graph.all_nodes() for problem in _problems(node)]
    for problem, count in Counter(problem for problem, _ in found).items():
        first = next(node for other, node in found if other == problem)
        notes.append(
            f"TensorRT 10.15 does not list {problem} as supported: {count} x, first at "
            f"{first.name or first.outputs[0].name!r}. If yours refuses it, change the model there."
        )
    return notes


def _problems(node: ir.Node) -> Iterator[str]:
    if any(
        value.shape is not None and len(value.shape) > _MOST_DIMENSIONS for value in node.outputs
    ):
        yield f"a tensor of more than {_MOST_DIMENSIONS} dimensions"
    if is_op(node, "Resize"):
        for name, allowed in _RESIZES.items():
            if (value := attribute(node, name, allowed[0])) not in allowed:
                yield f"Resize with {name}={value}"
    if is_op(node, "MaxPool") and set(attribute(node, "dilations", ())) - {1}:
        yield "MaxPool with dilations"
    if is_op(node, "MaxPool", "LayerNormalization") and any(
        value.uses() or value.is_graph_output() for value in node.outputs[1:]
    ):
        yield f"a second output of {node.op_type}"
    if is_op(node, "InstanceNormalization") and not all(
        value is not None and ir.convenience.get_const_tensor(value) is not None
        for value in node.inputs[1:]
    ):
        yield "InstanceNormalization with a computed scale or bias"

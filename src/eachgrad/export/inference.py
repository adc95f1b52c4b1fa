"""ONNX's type and shape inference, for models of any size."""

import onnx
import onnx_ir as ir

_SMALL = 1024  # bytes; inference reads the contents of small tensors, such as shapes


def infer_types(model: ir.Model) -> bool:
    """Fill in types and shapes. Return whether the model passes ONNX's strict inference."""
    try:
        _infer(model, strict=True)
    except onnx.shape_inference.InferenceError:
        _infer(model, strict=False)
        return False
    return True


def _infer(model: ir.Model, *, strict: bool) -> None:
    proto = onnx.shape_inference.infer_shapes(
        without_weights(model), check_type=strict, strict_mode=strict, data_prop=True
    )
    for graph, inferred in zip(model.graphs(), ir.from_proto(proto).graphs(), strict=True):
        for node, twin in zip(graph, inferred, strict=True):
            for value, known in zip(node.outputs, twin.outputs, strict=False):
                value.type = value.type or known.type
                # A graph's outputs keep the sizes that their author named.
                if known.shape is not None and not (value.is_graph_output() and value.shape):
                    value.shape = known.shape


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model with its large initializers declared as inputs, so that it is small."""
    graph = model.graph
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor) and value.const_value.nbytes <= _SMALL:
            (value.const_value,) = ir.external_data.convert_tensors_from_external(
                [value.const_value]
            )
    large = {
        value: value.const_value
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.nbytes > _SMALL
    }
    added = [value for value in large if not value.is_graph_input()]
    try:
        for value, tensor in large.items():
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            graph.initializers.pop(str(value.name))
        graph.inputs.extend(added)
        return ir.to_proto(model)
    finally:
        for value in added:
            graph.inputs.remove(value)
        for value in large:
            graph.register_initializer(value)

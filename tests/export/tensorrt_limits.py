"""The limits of TensorRT's ONNX importer, for checking files where there is no GPU.

The facts are from NVIDIA's onnx-tensorrt: docs/operators.md at TensorRT 10.15, and the function
normalizationHelper in importerUtils.cpp; that one group is misread is TensorRT's issue 4756.
Only operators that these tests' models need are listed, so any other has to be looked up.
"""

import onnx_ir as ir

OPSETS = range(9, 25)
FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
NUMBERS = FLOATS | {ir.DataType.INT32, ir.DataType.INT64}
TYPES_OF_FIRST_INPUT = {
    **dict.fromkeys(
        """BatchNormalization Clip Conv ConvTranspose Cos Erf Exp Gemm GroupNormalization
        InstanceNormalization LayerNormalization LeakyRelu MatMul MaxPool Reciprocal Resize Sigmoid
        Sin Softmax Sqrt Tanh""".split(),  # noqa: SIM905
        FLOATS,
    ),
    **dict.fromkeys(
        """Abs Add Div IsNaN Max Min Mul Neg Pad Pow Range ReduceL2 ReduceMax ReduceMean ReduceSum
        Relu Sub""".split(),  # noqa: SIM905
        NUMBERS,
    ),
    **dict.fromkeys(
        """Cast Concat Expand Gather Identity Reshape Shape Slice Split Squeeze Transpose Unsqueeze
        Where""".split(),  # noqa: SIM905
        NUMBERS | {ir.DataType.BOOL},
    ),
}
RESIZE_MODES = {
    "mode": {"nearest", "linear"},
    "coordinate_transformation_mode": {
        *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
        *("asymmetric", "align_corners"),
    },
    "antialias": {0},
    "keep_aspect_ratio_policy": {"stretch"},
}


def violations(path):
    model = ir.passes.common.ShapeInferencePass()(ir.load(path)).model
    found = [] if model.opset_imports[""] in OPSETS else ["opset"]
    for node in model.graph.all_nodes():
        found += [f"{node.op_type}: {problem}" for problem in _problems(node)]
    return found


def _problems(node):
    if node.domain or node.op_type not in TYPES_OF_FIRST_INPUT:
        yield "not known to be supported"
        return
    x, attributes = node.inputs[0], {name: a.value for name, a in node.attributes.items()}
    if x.dtype not in TYPES_OF_FIRST_INPUT[node.op_type]:
        yield f"type {x.dtype}"
    if x.shape is not None and len(x.shape) > 8:
        yield "rank above 8"
    is_norm = node.op_type in ("GroupNormalization", "InstanceNormalization")
    takes_axes = node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze")
    if (is_norm or takes_axes) and not all(value.is_initializer() for value in node.inputs[1:]):
        yield "an operand is not an initializer"
    if is_norm and (x.shape is None or len(x.shape) < 3):
        yield "rank below 3"
    if is_norm and any(value.dtype != x.dtype for value in node.inputs):
        yield "mixed types"
    if attributes.get("num_groups") == 1:
        yield "one group"
    if node.op_type in ("LayerNormalization", "MaxPool") and len(node.outputs) > 1:
        yield "a second output"
    if node.op_type == "MaxPool" and set(attributes.get("dilations", ())) - {1}:
        yield "dilation"
    if node.op_type == "Resize":
        for name, allowed in RESIZE_MODES.items():
            if name in attributes and attributes[name] not in allowed:
                yield f"{name}={attributes[name]}"

"""Real runtimes, and the definition of GroupNorm to hold them to."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import openvino
from onnx.reference import ReferenceEvaluator


def onnx_runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def open_vino(path):
    # Left alone, it would compute in bfloat16 or float16 on processors that have them.
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(str(path), "CPU", settings)
    request = compiled.create_infer_request()

    def run(*inputs):
        request.start_async([np.asarray(x) for x in inputs])  # On one thread, `infer` drops errors.
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return run


def reference(path):
    """ONNX's evaluator, which unlike the CPU runtimes computes float16 nodes in float16."""
    evaluator = ReferenceEvaluator(onnx.load(path))
    names = evaluator.input_names
    return lambda *xs: evaluator.run(None, dict(zip(names, map(np.asarray, xs), strict=True)))


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": open_vino}


def operators(path):
    """How often each operator occurs, in sub-graphs too."""
    return Counter(node.op_type for node in ir.load(path).graph.all_nodes())


def group_norm(x, groups, scale=1.0, bias=0.0, epsilon=1e-5):
    grouped = np.asarray(x, np.float64).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(2, keepdims=True)
    y = (centred / np.sqrt(grouped.var(2, keepdims=True) + epsilon)).reshape(x.shape)
    along_channels = [-1] + [1] * (x.ndim - 2)
    return y * np.reshape(scale, along_channels) + np.reshape(bias, along_channels)


def error(result, expected):
    """The largest difference, over the largest expected magnitude."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    return np.abs(result - expected).max() / (np.abs(expected).max() or 1)

"""Simplifying an exported graph without changing what it computes."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from eachgrad.export.editing import Names, Splice, attribute, is_op, operand

# The exporter's own optimiser is not used, because it takes x + 1e-8 for x + 0 and x * 1.00001
# for x * 1. These rules compare no numbers.
_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.dropout_inference_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)

# What layers do to their weights: scaling, standardising, flipping, and summing squares.
_WEIGHT_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Clip", "Cast"),
    *("ReduceL2", "ReduceMean", "ReduceSum"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)


def tidy(model: ir.Model) -> None:
    for _ in range(2):
        should_fold = partial(_should_fold, live=_live_nodes(model))
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
        _fold_layer_norms(model)
        rewriter.RewritePass(_RULES)(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        # Only small ones: layers whose weights happen to be equal keep their own.
        passes.DeduplicateInitializersPass(size_limit=1),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        # The nodes' metadata holds stack traces, with this machine's paths.
        passes.ClearMetadataAndDocStringPass(),
    )(model)


def _fold_layer_norms(model: ir.Model) -> None:
    """Standardise weights now. The optimiser folds no operator that may have several outputs."""
    names = Names(model)
    for node in [node for node in model.graph.all_nodes() if is_op(node, "LayerNormalization")]:
        arrays = [v.const_value.numpy() for v in node.inputs if v and v.const_value is not None]
        result = node.outputs[0]
        if len(arrays) == len(node.inputs) and result.dtype is not None:
            x, scale, *bias = (array.astype(np.float64) for array in arrays)
            axes = tuple(range(attribute(node, "axis", -1) % x.ndim, x.ndim))
            deviation = np.sqrt(x.var(axes, keepdims=True) + attribute(node, "epsilon", 1e-5))
            folded = (x - x.mean(axes, keepdims=True)) / deviation * scale + sum(bias)
            splice = Splice(node, names)
            splice.replace(result, splice.constant("standardised", folded, result.dtype))


def _live_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes whose results depend on an input."""
    live: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        if any(v is not None and (v.is_graph_input() or v.producer() in live) for v in node.inputs):
            live.add(node)
    return live


def _should_fold(node: ir.Node, live: set[ir.Node]) -> bool | None:
    """Compute derived weights now, however large, unless the file would grow by it.

    None leaves the choice to the optimiser, which folds small tensors only.
    """
    if is_op(node, "LayerNormalization", "Dropout"):  # The optimiser would freeze a dropout's mask.
        return False
    inputs = [value for value in node.inputs if value is not None]
    if not is_op(node, *_WEIGHT_ARITHMETIC) or any(v.const_value is None for v in inputs):
        return None
    result, weight = node.outputs[0], max(inputs, key=_size)
    if is_op(node, "Cast") and _item_size(result) > _item_size(operand(node, 0)):
        if weight.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            return None
        return live.isdisjoint(result.consumers())  # A float16 weight stays so in the file.
    is_tied = not live.isdisjoint(weight.consumers())
    return None if is_tied or _size(result) > _size(weight) else True


def _size(value: ir.Value) -> float:
    if value.const_value is not None:
        return value.const_value.size
    shape = value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else math.inf


def _item_size(value: ir.Value) -> float:
    return 0 if value.dtype is None else value.dtype.itemsize

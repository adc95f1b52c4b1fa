"""From a captured program to a tidy ONNX graph."""

import ast
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram

from eachgrad.errors import EachgradError
from eachgrad.export.editing import Names, Splice, attribute, is_op, operand
from eachgrad.export.forms import PYTORCH
from eachgrad.export.storage import summary
from eachgrad.export.tracing.tidying import tidy

LOWEST_TRANSLATED_OPSET = 18


def translate(
    program: ExportedProgram, opset: int, input_names: Sequence[str], output_names: Sequence[str]
) -> tuple[ir.Model, list[str]]:
    """Return the program in opset 18 or ``opset``, with a marker for each GroupNorm.

    Also name the buffers that the program both changes and uses. The graph only uses them.
    """
    try:
        exported = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=max(opset, LOWEST_TRANSLATED_OPSET),
            optimize=False,
            verbose=False,
            custom_translation_table={
                torch.ops.aten.bernoulli.default: _bernoulli,
                torch.ops.aten.group_norm.default: _group_norm,
            },
        )
    except torch.onnx.OnnxExporterError as error:
        raise EachgradError(
            f"PyTorch cannot translate the model to ONNX: {summary(error)}. "
            "Write that operation with others, or try a later opset."
        ) from error
    assert exported is not None
    assert exported.exported_program is not None
    model = exported.model
    passes.InlinePass()(model)
    _mark_group_norms(model)
    changed = exported.exported_program.graph_signature.buffers_to_mutate.values()
    state = [_users_name(name) for name in changed if name in model.graph.initializers]
    tidy(model)
    _rename(model, input_names, output_names)
    return model, state


def _bernoulli(self: Any) -> Any:
    """Not ONNX's Bernoulli, for which ONNX Runtime draws a one with probability 1 − p."""
    op: Any = onnxscript.opset18
    chance = op.Cast(self, to=ir.DataType.FLOAT)
    return op.CastLike(op.Less(op.RandomUniformLike(chance), chance), self)


def _group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    # A placeholder at any opset, until it is marked. The input stands in for what is missing.
    scale, bias = (input if value is None else value for value in (weight, bias))
    return onnxscript.opset21.GroupNormalization(
        input, scale, bias, epsilon=eps, num_groups=num_groups
    )


def _mark_group_norms(model: ir.Model) -> None:
    names = Names(model)
    for node in [n for n in model.graph.all_nodes() if is_op(n, "GroupNormalization")]:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        layer = scopes[-2].partition(".")[2] if len(scopes) > 1 else None
        splice, dtype = Splice(node, names, layer or "norm"), node.outputs[0].dtype
        assert dtype is not None
        x, scale, bias = (operand(node, index) for index in range(3))
        marked = splice.marker(
            x,
            None if scale is x else splice.cast(scale, dtype),
            None if bias is x else splice.cast(bias, dtype),
            groups=attribute(node, "num_groups"),
            epsilon=attribute(node, "epsilon"),
            dtype=dtype,
            found=PYTORCH,
        )
        splice.replace(node.outputs[0], marked)
    passes.RemoveUnusedNodesPass()(model)


def _users_name(name: str) -> str:
    """What the user's model calls a tensor of the FlatModel around it."""
    return name.removeprefix("model.")


def _rename(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    graph = model.graph
    reserved = {*input_names, *output_names, *graph.initializers}
    for value in list(graph.initializers.values()):
        short = _users_name(str(value.name))
        if short not in reserved:
            value.name = short
    for value, name in zip(
        (*graph.inputs, *graph.outputs), (*input_names, *output_names), strict=True
    ):
        value.name = name
    passes.NameFixPass()(model)

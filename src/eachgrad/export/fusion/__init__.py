"""Finding every GroupNorm in a graph, whatever its form, and putting a marker in its place."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from eachgrad.export.editing import MARKER_DOMAIN, Names
from eachgrad.export.facts import GraphFacts
from eachgrad.export.fusion.decomposed import NearMiss, fuse_decomposed
from eachgrad.export.fusion.instance_form import match_instance_form
from eachgrad.export.fusion.moments_form import match_moments_form
from eachgrad.export.fusion.operators import replace_microsoft, replace_standard

__all__ = ["fuse"]


def fuse(model: ir.Model) -> list[str]:
    """Mark the model's GroupNorms, and say why each near miss was left alone.

    The model needs opset 17 or later, no local functions, and inferred types.
    """
    RemoveUnusedNodesPass()(model)
    model.opset_imports[MARKER_DOMAIN] = 1
    facts, names = GraphFacts(), Names(model)
    misses: dict[ir.Node, NearMiss] = {}
    for node in list(model.graph.all_nodes()):
        try:
            match node.domain, node.op_type:
                case "", "GroupNormalization":
                    replace_standard(node, model.opset_imports[""], facts, names)
                case "com.microsoft", "GroupNorm" | "SkipGroupNorm":
                    replace_microsoft(node, facts, names)
                case "", "InstanceNormalization" if found := match_instance_form(node, facts):
                    fuse_decomposed(found, facts, names)
                case "", "Reshape" if found := match_moments_form(node, facts):
                    fuse_decomposed(found, facts, names)
        except NearMiss as reason:
            misses[node] = reason
    RemoveUnusedNodesPass()(model)
    return [
        f"{node.op_type} {node.name or node.outputs[0].name!r} is left alone: {reason}."
        for node, reason in misses.items()
        if node.graph is not None  # Otherwise it was part of a layer that was fused.
    ]

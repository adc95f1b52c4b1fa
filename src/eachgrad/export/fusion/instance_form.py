"""PyTorch's form: Reshape to [N, groups, -1], InstanceNormalization, Reshape back.

It may have casts to float32 and back, and may subtract one number from each group first.
"""

import onnx_ir as ir

from eachgrad.export.editing import attribute, is_op, made_by, operand
from eachgrad.export.facts import GraphFacts
from eachgrad.export.forms import CENTRED, INSTANCE
from eachgrad.export.fusion.decomposed import Decomposed, NearMiss


def match_instance_form(norm: ir.Node, facts: GraphFacts) -> Decomposed | None:
    value, form = operand(norm, 0), INSTANCE
    shift = made_by(value, "Sub")
    if shift is not None and _is_mean_of_each_group(operand(shift, 1), operand(shift, 0), facts):
        value, form = operand(shift, 0), CENTRED
    if cast := made_by(value, "Cast"):
        value = operand(cast, 0)
    opening, closing = made_by(value, "Reshape"), _closing(norm.outputs[0])
    if opening is None or closing is None:
        return None

    outer, inner = value.dtype, norm.outputs[0].dtype
    if outer is None or outer != closing.outputs[0].dtype or not outer.is_floating_point():
        raise NearMiss("its input and its result are not known to have one type")
    if inner is not None and inner != outer and inner.itemsize <= outer.itemsize:
        raise NearMiss("it rounds its input to a narrower type")
    scale, bias = facts.constant(operand(norm, 1)), facts.constant(operand(norm, 2))
    if scale is None or bias is None:
        raise NearMiss("its own scale and bias are not constant")
    epsilon = attribute(norm, "epsilon", 1e-5)
    return Decomposed(form, norm.name, opening, closing, scale.size, epsilon, scale, bias)


def _closing(normalised: ir.Value) -> ir.Node | None:
    casts = [node.outputs[0] for node in normalised.consumers() if is_op(node, "Cast")]
    users = [node for value in (normalised, *casts) for node in value.consumers()]
    return next((node for node in users if is_op(node, "Reshape")), None)


def _is_mean_of_each_group(shift: ir.Value, grouped: ir.Value, facts: GraphFacts) -> bool:
    """Whether ``shift`` is a mean over some of each group, which the norm would take off anyway."""
    mean = made_by(shift, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1) or len(facts.dims(grouped) or ()) != 3:
        return False
    averaged = operand(mean, 0)
    part = made_by(averaged, "Slice")
    if part is not None and len(part.inputs) > 3:
        axes = facts.constant(part.inputs[3])
        if axes is not None and axes.tolist() in ([2], [-1]):
            averaged = operand(part, 0)
    return averaged is grouped and facts.size(shift, 2) == 1

"""Operations that work along some dimensions and leave the others apart."""

from eachgrad.graph import nodes
from eachgrad.graph.derive import UNKNOWN, NodeStep, Verdict, derives


@derives(
    "Sum Nansum Mean Prod Max Min Amax Amin Aminmax Median Nanmedian Mode Kthvalue",
    "Var VarMean Std StdMean Logsumexp Norm LinalgVectorNorm",
)
def reduction(step: NodeStep) -> Verdict:
    if not nodes.saves(step.node, "dim"):  # The overloads of two tensors, or of the whole one.
        return step.broadcast() if len(step.node.next_functions) == 2 else UNKNOWN
    if len(step.shape) == len(step.input_shape):
        return step.to(step.dim)
    reduced = step.dims("dim")
    return step.to([dim for dim in range(len(step.input_shape)) if dim not in reduced][step.dim])


@derives(
    "Softmax LogSoftmax SafeSoftmax SoftmaxBackwardData LogSoftmaxBackwardData Glu",
    "Cumsum Cumprod Cummax Cummin Logcumsumexp Sort Topk SliceBackward FftR2C FftC2R FftC2C",
)
def along_dimensions(step: NodeStep) -> Verdict:
    return step.unless(step.dim in step.dims("dim"))


@derives("NllLoss NllLoss2D MultiMarginLoss MultilabelMarginLoss")
def class_loss(step: NodeStep) -> Verdict:
    """The input has the classes on dimension 1, and the output has none."""
    return step.to(step.dim + (step.dim > 0)) if step.slot == 0 else UNKNOWN


@derives("CtcLoss")
def sequence_loss(step: NodeStep) -> Verdict:
    return step.to(1)

"""Operations in which an output element depends on one element of each broadcast input."""

from eachgrad.graph.derive import UNKNOWN, NodeStep, Verdict, derives

ARITHMETIC = """
    Abs Acos Acosh Add Addcdiv Addcmul Angle Asin Asinh Atan Atan2 Atanh Ceil Clamp ClampMax
    ClampMin Complex Conj ConjPhysical Copysign Cos Cosh Deg2Rad Digamma Div Erf Erfc Erfinv Exp
    Exp2 Expm1 Floor Fmax Fmin Fmod Frac Hypot I0 Ldexp Lerp Lgamma Log Log10 Log1P Log2 Logaddexp
    Logaddexp2 Logit Maximum Minimum Mul NanToNum Neg Polar Polygamma Pow Rad2Deg Reciprocal
    Remainder Round Rsqrt Rsub Sgn Sign Sin Sinc Sinh SpecialEntr SpecialErfcx SpecialLogNdtr
    SpecialNdtri SpecialXlog1Py Sqrt Sub Tan Trunc Xlogy
"""
ACTIVATIONS = """
    Celu Elu Gelu Hardshrink Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid Mish PreluKernel
    Relu RreluWithNoise Sigmoid Silu Softplus Softshrink Tanh Threshold
"""
COPIES_AND_MASKS = """
    Alias Clone CopyBackwards Expand Fill FusedDropout MaskedFill NativeDropout ToCopy Tril Triu
    Where Zero
"""
# Reduced losses are scalars, which no two samples can share out.
LOSSES = """
    BinaryCrossEntropy BinaryCrossEntropyWithLogits HuberLoss MseLoss SmoothL1Loss SoftMarginLoss
"""
# A gradient penalty puts the backward operations in the graph too.
SECOND_ORDER = " ".join(f"{name}Backward" for name in f"{ACTIVATIONS} NativeDropout".split())


@derives(ARITHMETIC, ACTIVATIONS, COPIES_AND_MASKS, LOSSES, SECOND_ORDER)
def pointwise(step: NodeStep) -> Verdict:
    return step.broadcast()


@derives("BackwardHookFunctionBackward")
def module_hook_marker(step: NodeStep) -> Verdict:
    """``register_full_backward_hook`` sends a module's tensors through this identity."""
    return step.layout if len(step.node.next_functions) == 1 else UNKNOWN

"""The quantities that ``backpack`` can leave on the parameters."""

from eachgrad.compat.backpack.extensions.curvmatprod import GGNMP, HMP, PCHMP
from eachgrad.compat.backpack.extensions.firstorder import (
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
)
from eachgrad.compat.backpack.extensions.secondorder import (
    HBP,
    KFAC,
    KFLR,
    KFRA,
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    BatchDiagHessian,
    DiagGGNExact,
    DiagGGNMC,
    DiagHessian,
    SqrtGGNExact,
    SqrtGGNMC,
)

__all__ = [
    "GGNMP",
    "HBP",
    "HMP",
    "KFAC",
    "KFLR",
    "KFRA",
    "PCHMP",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "BatchGrad",
    "BatchL2Grad",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "SqrtGGNExact",
    "SqrtGGNMC",
    "SumGradSquared",
    "Variance",
]

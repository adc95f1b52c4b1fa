"""Diagonals, square roots and Kronecker factors of the curvature. Each needs an extended loss."""

from eachgrad.compat.backpack.extensions.secondorder.diag_ggn import (
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    DiagGGNExact,
    DiagGGNMC,
)
from eachgrad.compat.backpack.extensions.secondorder.diag_hessian import (
    BatchDiagHessian,
    DiagHessian,
)
from eachgrad.compat.backpack.extensions.secondorder.hbp import HBP, KFAC, KFLR, KFRA
from eachgrad.compat.backpack.extensions.secondorder.sqrt_ggn import SqrtGGNExact, SqrtGGNMC

__all__ = [
    "HBP",
    "KFAC",
    "KFLR",
    "KFRA",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "SqrtGGNExact",
    "SqrtGGNMC",
]

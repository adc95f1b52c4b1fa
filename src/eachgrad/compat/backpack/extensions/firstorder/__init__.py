"""Quantities of the per-sample gradients. Each ``g[n]`` includes the loss's reduction."""

from eachgrad.compat.backpack.extensions.firstorder.batch_grad import BatchGrad
from eachgrad.compat.backpack.extensions.firstorder.batch_l2_grad import BatchL2Grad
from eachgrad.compat.backpack.extensions.firstorder.sum_grad_squared import SumGradSquared
from eachgrad.compat.backpack.extensions.firstorder.variance import Variance

__all__ = ["BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance"]

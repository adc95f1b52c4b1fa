from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack.extensions.curvmatprod.base import MatrixProducts, Terms
from eachgrad.curvature.second_order import product_at

__all__ = ["HMP"]


class HMP(MatrixProducts):
    """Sets ``hmp``, for the Hessian."""

    def __init__(self, savefield: str = "hmp") -> None:
        super().__init__(savefield)

    def _terms(self, backward: Backward, losses: list[Loss]) -> Terms:
        hessians = [loss.hessian(backward.parameters) for loss in losses]
        return lambda edge, _: [product_at(hessian, edge) for hessian in hessians]

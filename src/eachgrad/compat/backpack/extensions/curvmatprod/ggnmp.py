from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack.extensions.curvmatprod.base import (
    MatrixProduct,
    MatrixProducts,
    Terms,
    sandwich,
)
from eachgrad.curvature import GGN
from eachgrad.curvature.columns import Columns
from eachgrad.curvature.jacobian import Jacobian
from eachgrad.graph.nodes import Edge

__all__ = ["GGNMP"]


class GGNMP(MatrixProducts):
    """Sets ``ggnmp``, for the Gauss-Newton matrix."""

    def __init__(self, savefield: str = "ggnmp") -> None:
        super().__init__(savefield)

    def _terms(self, backward: Backward, losses: list[Loss]) -> Terms:
        for loss in losses:
            loss.jacobian.check_hooks()
        pairs = [(loss, loss.columns()) for loss in losses]
        return lambda edge, parameter: [_term(*pair, edge, parameter) for pair in pairs]


def _term(loss: Loss, columns: Columns, edge: Edge, parameter: Tensor | None) -> MatrixProduct:
    if parameter is None:
        return sandwich(loss.point.edge, columns.outer_times, edge)
    block = GGN(Jacobian(loss.point, {"block": parameter}), columns)
    return lambda v: block.matvec(v.flatten())

from functools import partial

import torch
from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._chains import chain
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack.extensions.curvmatprod.base import MatrixProduct, Terms, sandwich
from eachgrad.compat.backpack.extensions.curvmatprod.ggnmp import GGNMP
from eachgrad.compat.backpack.extensions.secondorder.hbp import RESIDUALS
from eachgrad.errors import InvalidArgument
from eachgrad.graph.nodes import Edge
from eachgrad.graph.walk import Graph

__all__ = ["PCHMP"]


class PCHMP(GGNMP):
    """Sets ``pchmp``, for the positive-curvature Hessian (Chen, Chou and Chang 2019).

    To the Gauss-Newton matrix, each activation adds ``gradient × f''`` with its negative values
    set to zero (``"clip"``) or turned round (``"abs"``).
    """

    def __init__(self, savefield: str = "pchmp", modify: str = "clip") -> None:
        super().__init__(savefield)
        if modify not in ("clip", "abs"):
            raise InvalidArgument(f"modify is {modify!r}. Use 'clip' or 'abs'.")
        self._modify = modify

    def get_modification_mode(self) -> str:
        return self._modify

    def _terms(self, backward: Backward, losses: list[Loss]) -> Terms:
        links = chain(backward, losses, "PCHMP")
        grads = backward.gradients_at([link.output.edge for link in links])
        residuals = {
            link.input.edge: RESIDUALS[f"pch-{self._modify}"](link.residual(grad))
            for link, grad in zip(links, grads, strict=True)
            if link.input is not None
        }
        curved = {above: residual for above, residual in residuals.items() if residual.any()}
        gauss_newton = super()._terms(backward, losses)

        def terms(edge: Edge, parameter: Tensor | None) -> list[MatrixProduct]:
            reaching = (above for above in curved if Graph(above, [edge]).order)
            added = [sandwich(above, partial(torch.mul, curved[above]), edge) for above in reaching]
            return [*gauss_newton(edge, parameter), *added]

        return terms

"""The diagonal of the Hessian."""

from functools import partial
from typing import Any

import torch

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import losses_of
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.compat.backpack._samples import common_count
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values, ready
from eachgrad.compat.backpack.extensions.secondorder.base import (
    SecondOrderBackpropExtension,
    parameters_below,
)
from eachgrad.curvature.point import Point
from eachgrad.curvature.second_order import signed_columns
from eachgrad.graph.layout import Layout

__all__ = ["BatchDiagHessian", "DiagHessian"]


class DiagHessian(SecondOrderBackpropExtension):
    """Sets ``diag_h``, in the parameter's shape."""

    _per_sample = False

    def __init__(self) -> None:
        super().__init__("diag_h_batch" if self._per_sample else "diag_h")

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        losses = losses_of(backward, by_sample=self._per_sample)
        if self._per_sample:
            common_count([loss.jacobian for loss in losses])
        parameters = parameters_below(backward, losses)
        parts = [loss.hessian(parameters).diagonal(self._per_sample) for loss in losses]
        totals = {name: sum(part[name] for part in parts) for name in parameters}
        return ready(totals), partial(_signed_roots, backward)


class BatchDiagHessian(DiagHessian):
    """Sets ``diag_h_batch``, of shape [N, *shape]."""

    _per_sample = True


def _signed_roots(backward: Backward, call: ModuleCall) -> dict[str, Any]:
    """The Hessian by the call's output, as BackPACK holds it: one square root less another."""
    shape, edge = call.output_shapes[0], backward.edge(call.outputs[0])
    assert edge is not None
    point = Point(edge, Layout.along(shape, 0, shape[0]), None)
    hessians = (loss.hessian(backward.parameters) for loss in losses_of(backward))
    columns = [pair for hessian in hessians for pair in signed_columns(hessian, point)]
    matrices = [
        torch.stack([point.zeros(), *(column for own, column in columns if own == sign)])
        for sign in (1, -1)
    ]
    return {"matrices": [matrix.reshape(-1, *shape) for matrix in matrices], "signs": [1.0, -1.0]}

"""The diagonal of the Gauss-Newton matrix."""

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import losses_of
from eachgrad.compat.backpack._samples import common_count
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values, ready
from eachgrad.compat.backpack.extensions.secondorder.base import (
    SecondOrderBackpropExtension,
    parameters_below,
)
from eachgrad.curvature.sums import Squares

__all__ = [
    "BatchDiagGGN",
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "DiagGGN",
    "DiagGGNExact",
    "DiagGGNMC",
]


class DiagGGN(SecondOrderBackpropExtension):
    """Summed over the samples, in the parameter's shape."""

    _per_sample = False

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        losses = losses_of(backward, by_sample=self._per_sample)
        count = common_count([loss.jacobian for loss in losses]) if self._per_sample else 0
        squares = Squares(parameters_below(backward, losses), count, self._per_sample)
        roots, arriving = self._roots(backward, losses)
        for root in roots:
            for _, pieces in root.passes():
                squares.add(pieces)
        return ready(squares.totals), arriving


class BatchDiagGGN(DiagGGN):
    """Each sample's, [N, *shape]."""

    _per_sample = True


class DiagGGNExact(DiagGGN):
    """Sets ``diag_ggn_exact``."""

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact")


class DiagGGNMC(DiagGGN):
    """Sets ``diag_ggn_mc``, an unbiased estimate from ``mc_samples`` columns."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc")
        self._sample(mc_samples)


class BatchDiagGGNExact(BatchDiagGGN):
    """Sets ``diag_ggn_exact_batch``."""

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact_batch")


class BatchDiagGGNMC(BatchDiagGGN):
    """Sets ``diag_ggn_mc_batch``, an unbiased estimate from ``mc_samples`` columns."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc_batch")
        self._sample(mc_samples)

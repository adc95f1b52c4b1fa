"""Square roots of each sample's Gauss-Newton matrix."""

from collections.abc import Sequence

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import losses_of
from eachgrad.compat.backpack._samples import common_count
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values, ready
from eachgrad.compat.backpack.extensions.secondorder.base import (
    SecondOrderBackpropExtension,
    parameters_below,
)
from eachgrad.curvature.sums import stacked

__all__ = ["SqrtGGN", "SqrtGGNExact", "SqrtGGNMC"]


class SqrtGGN(SecondOrderBackpropExtension):
    """[columns, N, *shape], or the samples that ``subsampling`` lists in place of all N."""

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        losses = losses_of(backward, by_sample=True)
        count = common_count([loss.jacobian for loss in losses])
        roots, arriving = self._roots(backward, losses, every_column=True)
        passes = (one for root in roots for one in root.passes())
        rows = count if self._subsampling is None else len(self._subsampling)
        total = sum(root.total for root in roots)
        return ready(stacked(parameters_below(backward, losses), passes, total, rows)), arriving


class SqrtGGNExact(SqrtGGN):
    """Sets ``sqrt_ggn_exact``, with one column per output of a sample."""

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_exact", subsampling=subsampling)


class SqrtGGNMC(SqrtGGN):
    """Sets ``sqrt_ggn_mc``, with ``mc_samples`` random columns."""

    def __init__(self, mc_samples: int = 1, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_mc", subsampling=subsampling)
        self._sample(mc_samples)

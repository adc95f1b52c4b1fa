from collections.abc import Sequence

from torch import Tensor

from eachgrad.compat.backpack.extensions.firstorder.base import FromGradients
from eachgrad.forms import Form
from eachgrad.gradients.result import _own


class BatchGrad(FromGradients):
    """Sets ``grad_batch``: the ``g[n]``, [N, *shape], or the rows that ``subsampling`` lists."""

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("grad_batch", subsampling=subsampling)

    def _quantity(self, form: Form) -> Tensor:
        return _own(form.dense(), form)

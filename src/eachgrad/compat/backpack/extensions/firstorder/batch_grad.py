from collections.abc import Sequence
from math import prod

from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack.extensions._pulls import gradients
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values
from eachgrad.compat.backpack.extensions.firstorder.base import FromGradients
from eachgrad.curvature.memory import check_room
from eachgrad.forms import Form
from eachgrad.gradients.result import own_copy

__all__ = ["BatchGrad"]


class BatchGrad(FromGradients):
    """Sets ``grad_batch``: the ``g[n]``, [N, *shape], or the rows that ``subsampling`` lists."""

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("grad_batch", subsampling=subsampling)

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        # One parameter at a time, because a hook may free each before the next is made.
        for name, form in gradients(backward).items():
            rows = form.count if self._subsampling is None else len(self._subsampling)
            size = rows * prod(form.shape) * form.dtype.itemsize
            check_room(size, form.device, f"grad_batch of {name}", "Use subsampling.")
        return super()._compute(backward)

    def _quantity(self, form: Form) -> Tensor:
        return own_copy(form.dense(), form)

from torch import Tensor

from eachgrad.compat.backpack.extensions.firstorder.base import FromGradients
from eachgrad.forms import Form

__all__ = ["BatchL2Grad"]


class BatchL2Grad(FromGradients):
    """Sets ``batch_l2``: the **squared** norm of each ``g[n]``, of shape [N]."""

    def __init__(self) -> None:
        super().__init__("batch_l2")

    def _quantity(self, form: Form) -> Tensor:
        return form.squared_norms(None)

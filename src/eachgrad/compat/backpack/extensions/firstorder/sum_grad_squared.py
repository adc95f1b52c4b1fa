from torch import Tensor

from eachgrad.compat.backpack.extensions.firstorder.base import FromGradients
from eachgrad.forms import Form

__all__ = ["SumGradSquared"]


class SumGradSquared(FromGradients):
    """Sets ``sum_grad_squared``: ``Σ g[n]²``, in the parameter's shape."""

    def __init__(self) -> None:
        super().__init__("sum_grad_squared")

    def _quantity(self, form: Form) -> Tensor:
        return form.sum_of_squares()

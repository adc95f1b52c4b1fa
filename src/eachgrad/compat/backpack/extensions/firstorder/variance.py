from torch import Tensor

from eachgrad.compat.backpack.extensions.firstorder.base import FromGradients
from eachgrad.forms import Form

__all__ = ["Variance"]


class Variance(FromGradients):
    """Sets ``variance``: ``Σ (g[n] − mean)² / N``, in the parameter's shape."""

    def __init__(self) -> None:
        super().__init__("variance")

    def _quantity(self, form: Form) -> Tensor:
        return form.variance()

from torch import Tensor, nn

from eachgrad.errors import InvalidArgument

__all__ = ["ScaleModule"]


class ScaleModule(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        if not isinstance(weight, (int, float)):
            raise InvalidArgument(f"ScaleModule's weight is {weight!r}. Give a number.")
        self.weight = float(weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x

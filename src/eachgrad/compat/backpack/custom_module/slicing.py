from torch import Tensor, nn

__all__ = ["Slicing"]


class Slicing(nn.Module):
    """``x[slice_info]``."""

    def __init__(self, slice_info: tuple[slice | int, ...]) -> None:
        super().__init__()
        self.slice_info = slice_info

    def forward(self, x: Tensor) -> Tensor:
        return x[self.slice_info]

from torch import Tensor, nn

__all__ = ["Permute"]


class Permute(nn.Module):
    """``x.permute(*dims)``, or ``x.transpose(*dims)`` with ``init_transpose``."""

    def __init__(self, *dims: int, init_transpose: bool = False) -> None:
        super().__init__()
        self.dims, self.init_transpose = dims, init_transpose

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(*self.dims) if self.init_transpose else x.permute(self.dims)

from collections.abc import Sequence

from torch import Tensor, nn

__all__ = ["Pad"]


class Pad(nn.Module):
    """``torch.nn.functional.pad`` as a module."""

    def __init__(self, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> None:
        super().__init__()
        self.pad, self.mode, self.value = pad, mode, value

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, self.pad, self.mode, self.value)

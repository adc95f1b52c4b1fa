from collections.abc import Sequence
from typing import Any

from torch import nn

__all__ = ["ReduceTuple"]


class ReduceTuple(nn.Module):
    """Picks one of several results, such as an LSTM's."""

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        self.index = index

    def forward(self, results: Sequence[Any]) -> Any:
        return results[self.index]

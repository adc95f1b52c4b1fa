from collections.abc import Sequence

from torch import Tensor

__all__ = ["subsample"]


def subsample(tensor: Tensor, dim: int = 0, subsampling: Sequence[int] | None = None) -> Tensor:
    """Return the slices along ``dim`` that ``subsampling`` lists, or all of them."""
    if subsampling is None:
        return tensor
    return tensor.movedim(dim, 0)[list(subsampling)].movedim(0, dim)

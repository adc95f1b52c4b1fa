"""Splitting each Poisson batch into pieces that fit in memory."""

from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from eachgrad import arguments
from eachgrad.compat.opacus._optimizer import PrivateOptimizer
from eachgrad.compat.opacus.data_loader import DPDataLoader
from eachgrad.errors import InvalidArgument

__all__ = ["BatchMemoryManager", "wrap_data_loader"]


def wrap_data_loader(
    *, data_loader: DataLoader[Any], max_batch_size: int, optimizer: Optimizer
) -> DataLoader[Any]:
    """Return a loader of pieces. ``optimizer.step()`` updates only after a batch's last piece."""
    if not (
        isinstance(data_loader, DPDataLoader)
        and isinstance(optimizer, PrivateOptimizer)
        and data_loader._loop is optimizer.loop
    ):
        raise InvalidArgument(
            "data_loader and optimizer must be the ones that one call of make_private returned."
        )
    piece = arguments.count("max_physical_batch_size", max_batch_size)
    return data_loader._in_pieces(optimizer.loop, piece)


class BatchMemoryManager:
    """A context manager that gives ``wrap_data_loader``'s loader."""

    def __init__(
        self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Optimizer
    ) -> None:
        self._loader = wrap_data_loader(
            data_loader=data_loader, max_batch_size=max_physical_batch_size, optimizer=optimizer
        )

    def __enter__(self) -> DataLoader[Any]:
        return self._loader

    def __exit__(self, *exception: object) -> None:
        """A batch left half done needs no clearing: the next one drops its sum."""

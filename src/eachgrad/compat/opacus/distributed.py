"""Scripts for Opacus import this wrapper, and use it only in several processes."""

from torch import nn

from eachgrad.errors import InvalidArgument

__all__ = ["DifferentiallyPrivateDistributedDataParallel"]

ONE_PROCESS = (
    "The Opacus drop-in runs in one process, on a plain module. To train in several processes, "
    "use eachgrad.PrivateTrainer."
)


class DifferentiallyPrivateDistributedDataParallel(nn.Module):
    """Building one raises ``InvalidArgument``, which says what to use instead."""

    def __init__(self, model: nn.Module) -> None:
        raise InvalidArgument(ONE_PROCESS)

"""Acting on values without waiting for the device that holds them."""

from collections.abc import Callable

import torch
from torch import Tensor

from eachgrad.kernels.devices import is_host


def mends_exactly(device: torch.device) -> bool:
    return is_host(device)


def wait_for(device: torch.device) -> None:
    """The last resort: all that is queued on the device has run when this returns."""
    torch.accelerator.synchronize(device)


def mended(
    values: Tensor,
    trusted: Tensor,
    exactly: Callable[[Tensor], Tensor],
    roughly: Callable[[], Tensor],
) -> Tensor:
    """`values` where they are trusted. It may be overwritten.

    The host works the others out again, from their indices. A device would have to be waited for,
    so it takes them from `roughly`, which has one for every index.
    """
    if not mends_exactly(values.device):
        return torch.where(trusted, values, roughly())
    if not trusted.all():
        doubtful = (~trusted).nonzero().flatten()
        values[doubtful] = exactly(doubtful)
    return values


class PendingFlag:
    """A bool tensor on its way to the host. Reading it waits for no work that was queued later."""

    def __init__(self, flag: Tensor) -> None:
        self.is_at_hand = is_host(flag.device)
        self._flag = flag.to("cpu", non_blocking=flag.is_cuda or flag.is_meta or flag.is_mps)
        self._arrival = None
        if flag.is_cuda or flag.is_mps:
            self._arrival = torch.accelerator.current_stream(flag.device).record_event()

    def __bool__(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        return bool(self._flag)

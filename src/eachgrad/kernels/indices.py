"""Sending indices that the host has worked out to a device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def sent(indices: NDArray[np.int64], device: torch.device) -> Tensor:
    """A tensor that may share the array's memory. The copy does not wait for the device."""
    if not (indices.flags.c_contiguous and indices.flags.writeable):
        indices = indices.copy()
    host = torch.from_numpy(indices)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

"""Refusing results that could not fit, before the work that would fill them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.kernels.capacity import capacity
from eachgrad.precision import wide_dtype


def check_room(size: int, device: torch.device, what: str, remedy: str) -> None:
    """``size`` is in bytes."""
    if size > (room := capacity(device)):
        raise EachgradError(
            f"{what} would take {size / 1e9:,.1f} GB, and the {device.type} device has "
            f"{room / 1e9:,.1f} GB. {remedy}"
        )


def zeros_for(
    parameters: Mapping[str, Tensor], *leading: int, what: str = "The result", remedy: str = ""
) -> dict[str, Tensor]:
    """``{name: [*leading, *shape]}``, in float32 or wider."""
    sizes = dict.fromkeys((parameter.device for parameter in parameters.values()), 0)
    for parameter in parameters.values():
        values = torch.Size(leading).numel() * parameter.numel()
        sizes[parameter.device] += values * wide_dtype(parameter.dtype).itemsize
    for device, size in sizes.items():
        fewer = "Use a smaller batch, or pass a mapping with fewer parameters."
        check_room(size, device, what, f"{remedy} {fewer}".strip())
    return {
        name: torch.zeros((*leading, *p.shape), dtype=wide_dtype(p.dtype), device=p.device)
        for name, p in parameters.items()
    }

"""Refusing results that could not fit, before the work that would fill them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.precision import wide_dtype

_CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


@cache
def capacity(device: torch.device) -> float:
    """All the bytes that the device could ever give this process, or inf if that is unknown."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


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

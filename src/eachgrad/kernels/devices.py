"""What each kind of device is good at."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cache

import torch
from torch import Tensor

from eachgrad.precision import cast, wide_dtype


class DeviceKind(Enum):
    HOST = auto()  # Reading a value costs nothing, and a cache is worth staying in.
    CUDA = auto()
    OTHER = auto()


# Meta tensors take CUDA's routes, so that a step can be explained and counted without a GPU.
KINDS = {"cpu": DeviceKind.HOST, "cuda": DeviceKind.CUDA, "meta": DeviceKind.CUDA}
_CHUNK_SCALE = 32  # From about a cache to enough to fill an accelerator.


def is_host(device: torch.device) -> bool:
    return KINDS.get(device.type) is DeviceKind.HOST


def is_cuda(device: torch.device) -> bool:
    return KINDS.get(device.type) is DeviceKind.CUDA


def chunk_values(on_host: int, device: torch.device) -> int:
    """How many values a temporary should hold on `device`."""
    return on_host if is_host(device) else on_host * _CHUNK_SCALE


def alike(tensors: Sequence[Tensor]) -> Iterable[list[int]]:
    """The places of the tensors that share a device and a dtype, and so can share a launch."""
    places: dict[object, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault((tensor.device, tensor.dtype), []).append(place)
    return places.values()


def as_factors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype, which is narrow only where tensor cores add such products in float32."""
    dtype = torch.promote_types(first.dtype, second.dtype)
    if dtype.itemsize < 4 and not _has_tensor_cores(first.device, dtype):
        dtype = wide_dtype(dtype)
    return cast(first, dtype), cast(second, dtype)


def written_dtype(factors: torch.dtype) -> torch.dtype:
    """The dtype for gradients that are written out. float16 lacks the range."""
    return factors if factors == torch.bfloat16 else wide_dtype(factors)


def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return is_cuda(device) and (device.type != "cuda" or _is_ampere_or_later(device))


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)

"""Kernels that Triton compiles for NVIDIA's GPUs. It is imported only once `suits` says yes.

Factors stay in autocast's dtype, products run on tensor cores, and every sum is float32.
"""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from eachgrad.kernels.devices import is_cuda
from eachgrad.kernels.switch import can_tune

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.bool)
_MODULES = ("convolution", "dense", "gram", "group_norm", "noise", "normalisation")


def suits(*tensors: Tensor) -> bool:
    """Whether these kernels may take the place of stock operations on these tensors."""
    device = tensors[0].device
    return (
        is_cuda(device)
        and all(t.dtype in _DTYPES and t.device == device and t.numel() for t in tensors)
        and can_tune(*tensors)
        and _can_import()
    )


def kernels(job: str) -> Any:
    """The module for a job, where its functions have the names of their twins."""
    return import_module(f"{__name__}.{job}")


@cache
def _can_import() -> bool:
    try:
        for name in _MODULES:
            kernels(name)
    except Exception as error:  # Triton is missing, as on Windows, or is of another age.
        message = "eachgrad: stock kernels will run on the GPU, as Triton cannot be used: %s"
        logging.getLogger("eachgrad").warning(message, error)
        return False
    return True

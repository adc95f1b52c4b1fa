"""GroupNorm with a fused activation, where a tuned kernel suits. `stock.group_norm` is the twin.

x is [samples, channels, *size], contiguous or channels-last. Each sample has its own weight and
bias, float32 [samples, channels], and so gets its own gradients for them.
"""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from eachgrad.kernels import cpu, cuda
from eachgrad.kernels.devices import is_cuda
from eachgrad.kernels.stock import group_norm as stock

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def suits(data: list[Tensor], parameters: list[Tensor]) -> bool:
    """Whether a tuned kernel can read these. Gradients are its caller's business."""
    dtype = data[0].dtype
    if dtype not in _DTYPES or any(tensor.dtype != torch.float32 for tensor in parameters):
        return False
    with torch.no_grad():
        if is_cuda(data[0].device):
            return cuda.suits(*data, *parameters)
        return cpu.suits(*data, dtype=dtype) and cpu.suits(*parameters)


def is_chosen(x: Tensor, groups: int, activation: str | None) -> bool:
    """Whether the kernel that suits x has also beaten its twin, where that is measured."""
    if not is_cuda(x.device):
        return True
    from eachgrad.kernels.cuda.group_norm import both_ways

    return both_ways.is_chosen(x, groups, activation)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activation: str | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and each group's mean and 1 / deviation: float64 [samples, groups, 2]."""
    found: tuple[Tensor, Tensor] = _kernels(x).forward(x, weight, bias, groups, eps, activation)
    return found


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, weight and bias. `grad` may have any strides."""
    x = stock.packed(x, stock.is_channels_last(x))
    x_grad, *rest = _kernels(x).backward(grad, x, weight, bias, statistics, activation)
    return x_grad, rest[0], rest[1]


def _kernels(x: Tensor) -> ModuleType:
    """Imported on first use, because it loads a compiler."""
    return import_module(f"eachgrad.kernels.{'cuda' if is_cuda(x.device) else 'cpu'}.group_norm")

"""Convolutions with weight standardisation (Qiao et al. 2019)."""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.nn._checks import check_counts, check_eps, check_floating
from eachgrad.precision import cast, widened


def standardize_weight(weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Return (weight − mean) / sqrt(variance + eps), over each row of ``[out, in, ...]``.

    The variance is biased, and is computed in float32 or wider.

    >>> standardize_weight(torch.tensor([[1.0, 3.0], [8.0, 4.0]]), eps=0.0)
    tensor([[-1.,  1.],
            [ 1., -1.]])
    """
    check_floating("standardize_weight", weight=weight)
    check_eps("standardize_weight", eps)
    if weight.ndim < 2:
        raise InvalidArgument(
            f"standardize_weight: weight must be [out, in, *kernel], not {list(weight.shape)}."
        )
    return cast(F.layer_norm(widened(weight), weight.shape[1:], eps=eps), weight.dtype)


class WSConv(internals.ConvBase):
    """What the three ranks share. It comes before a stock convolution in the order of bases."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *args: Any,
        eps: float = 1e-5,
        gain: float = 1.0,
        **kwargs: Any,
    ) -> None:
        place = type(self).__name__
        check_counts(place, in_channels=in_channels, out_channels=out_channels)
        check_eps(place, eps)
        if not isinstance(gain, float | Real) or not math.isfinite(gain):
            raise InvalidArgument(f"{place}: gain must be a finite number, not {gain!r}.")
        try:
            super().__init__(in_channels, out_channels, *args, **kwargs)
        except ValueError as error:
            raise InvalidArgument(f"{place}: {error}.") from None
        if self.weight.shape[1:].numel() == 1:
            raise InvalidArgument(
                f"{place}: each output channel has one weight, which standardises to zero. "
                "Use a larger kernel, fewer groups or a plain convolution."
            )
        self.eps, self.gain = eps, gain

    def standardized_weight(self) -> Tensor:
        """The weight that is used: mean 0 and deviation ``gain`` per output channel."""
        weight = standardize_weight(self.weight, self.eps)
        return weight if self.gain == 1 else weight * self.gain

    def forward(self, input: Tensor) -> Tensor:
        check_floating(type(self).__name__, input=input)
        rank = len(self.kernel_size)
        if input.ndim not in (rank + 1, rank + 2) or input.shape[-rank - 1] != self.in_channels:
            raise InvalidArgument(
                f"{type(self).__name__}: input must be [N, {self.in_channels}] and {rank} spatial "
                f"dimensions, not {list(input.shape)}."
            )
        return self._conv_forward(input, self.standardized_weight(), self.bias)

    def extra_repr(self) -> str:
        stock = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{stock}, eps={self.eps}, gain={self.gain}"


class WSConv1d(WSConv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on a standardised weight. See `WSConv2d`."""


class WSConv2d(WSConv, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and state dict, on a standardised weight.

    It convolves with ``gain * standardize_weight(weight, eps)``; both are keyword arguments.

    >>> WSConv2d(3, 8, 3, padding=1)(torch.randn(2, 3, 5, 5)).shape
    torch.Size([2, 8, 5, 5])
    """


class WSConv3d(WSConv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on a standardised weight. See `WSConv2d`."""

"""Group normalisation (Wu and He 2018), with an optional activation."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.nn._checks import check_counts, check_eps, check_floating

Activation = Literal["relu", "silu"] | None

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "silu": F.silu}


def activate(x: Tensor, activation: Activation) -> Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
) -> Tensor:
    """Return activation((input − mean) / sqrt(variance + eps) × weight + bias).

    ``input`` is ``[N, C, *size]``. Each sample's mean and biased variance are taken over each group
    of ``C / num_groups`` channels. The result has the input's dtype, and is channels-last if it is.

    >>> group_norm(torch.tensor([[1.0, 3.0, 20.0, 10.0]]), 2, eps=0.0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    _check_tensors(input, weight, bias)
    _check_settings(num_groups, input.shape[1], eps, activation)
    # PyTorch's channels-last CPU kernel loses the variance at a large mean; its other one does not.
    dense = input.is_contiguous()
    output = torch.group_norm(input if dense else input.contiguous(), num_groups, weight, bias, eps)
    if not dense and input.stride(1) == 1:
        output = output.movedim(1, -1).contiguous().movedim(-1, 1)
    return activate(output, activation)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the same arguments and state dict, and an optional activation.

    ``activation`` is ``"relu"``, ``"silu"`` or None. See `eachgrad.nn.functional.group_norm`.

    >>> GroupNorm(2, 4, activation="silu")(torch.randn(3, 4, 5, 5)).shape
    torch.Size([3, 4, 5, 5])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        check_counts("GroupNorm", num_channels=num_channels)
        _check_settings(num_groups, num_channels, eps, activation)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, bias=bias)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        suffix = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + suffix


def _check_settings(groups: int, channels: int, eps: float, activation: Activation) -> None:
    check_counts("GroupNorm", num_groups=groups)
    check_eps("GroupNorm", eps)
    if channels % groups:
        divisors = [count for count in range(1, channels + 1) if channels % count == 0]
        raise InvalidArgument(
            f"GroupNorm: {channels} channels do not divide into {groups} groups. "
            f"Choose num_groups from {divisors}."
        )
    if activation not in (None, *ACTIVATIONS):
        raise InvalidArgument(
            f"GroupNorm: activation must be 'relu', 'silu' or None, not {activation!r}."
        )


def _check_tensors(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    check_floating("GroupNorm", input=input)
    if input.ndim < 2:
        raise InvalidArgument(
            f"GroupNorm: input must be [N, C, *size], not {list(input.shape)}. "
            "Add a batch dimension with input[None]."
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        check_floating("GroupNorm", **{name: tensor})
        if tensor.shape != input.shape[1:2]:
            raise InvalidArgument(
                f"GroupNorm: input {list(input.shape)} has {input.shape[1]} channels, but {name} "
                f"is {list(tensor.shape)}. Channels belong in dimension 1, in any memory format."
            )

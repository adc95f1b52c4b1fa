"""Group normalisation (Wu and He 2018), with an optional activation."""

from typing import Any, Literal

import torch
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.kernels.stock import group_norm as stock
from eachgrad.kernels.stock.group_norm import activate
from eachgrad.nn import _tuned_group_norm as tuned
from eachgrad.nn._checks import check_counts, check_eps, check_floating
from eachgrad.precision import cast, wide_dtype
from eachgrad.releases import is_exporting

__all__ = ["Activation", "GroupNorm", "activate", "group_norm"]

Activation = Literal["relu", "silu"] | None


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
    if isinstance(input, torch.fx.Proxy):  # it has no shape to check
        return activate(torch.group_norm(input, num_groups, weight, bias, eps), activation)
    _check_tensors(input, weight, bias)
    _check_settings(num_groups, input.shape[1], eps, activation)
    if is_exporting():  # precision and layout are the runtime's business
        return activate(torch.group_norm(input, num_groups, weight, bias, eps), activation)
    dtype = wide_dtype(input.dtype)
    weight, bias = (None if tensor is None else cast(tensor, dtype) for tensor in (weight, bias))
    if tuned.is_eligible(input, weight, bias, num_groups, activation):
        return tuned.forward(input, weight, bias, num_groups, eps, activation)
    # PyTorch would round a 16-bit input's statistics to 16 bits for the backward pass.
    output = stock.forward(cast(input, dtype), weight, bias, num_groups, eps, activation)
    return cast(output, input.dtype)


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
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:  # torch 2.10 has no such argument.
            self.register_parameter("bias", None)
        self.activation = activation

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            output = torch.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
            return activate(output, self.activation)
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
    if activation not in (None, "relu", "silu"):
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

"""The tuned GroupNorm kernels as an autograd operation."""

from typing import Any

import torch
from torch import Tensor

from eachgrad.kernels import group_norm as kernels
from eachgrad.kernels.stock import group_norm as stock
from eachgrad.nn._eager import is_plain_eager
from eachgrad.precision import cast, widened
from eachgrad.rules import sample_dims

# On smaller inputs the calls from Python cost more than the kernels save.
FEWEST_VALUES = 200_000

# As an operator, the kernel is seen by the privacy checks, which follow records through each one.
_OPERATORS = torch.library.Library("eachgrad", "FRAGMENT")
_OPERATORS.define(
    "tuned_group_norm(Tensor x, Tensor weight, Tensor bias, int groups, float eps, str? activation)"
    " -> (Tensor, Tensor)"
)


def is_eligible(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    activation: str | None,
) -> bool:
    if torch.compiler.is_compiling():  # before any size is compared, which would add a guard
        return False
    # The stock path would copy any other layout there and back.
    pays = x.numel() * (1 if x.is_contiguous() else 3) >= FEWEST_VALUES
    parameters = [tensor for tensor in (weight, bias) if tensor is not None]
    return pays and _can_run([x], parameters) and kernels.is_chosen(x, groups, activation)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: str | None,
) -> Tensor:
    # Every sample gets a view of the parameters to itself. The backward kernel has each sample's
    # gradient anyway, and this way the per-sample engine finds them in the graph at no cost.
    rows = [
        x.new_full(x.shape[:2], default, dtype=torch.float32)
        if parameter is None
        else parameter.expand(x.shape[:2])
        for parameter, default in ((weight, 1.0), (bias, 0.0))
    ]
    arguments = stock.packed(x, stock.is_channels_last(x)), *rows, groups, eps, activation
    output: Tensor = TunedGroupNorm.apply(*arguments)  # type: ignore[no-untyped-call]
    return output


class TunedGroupNorm(torch.autograd.Function):
    """x is ``[N, C, *size]`` with no gaps; weight and bias are float32 ``[N, C]``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
        activation: str | None,
    ) -> Tensor:
        arguments = x, weight, bias, groups, eps, activation
        output, statistics = torch.ops.eachgrad.tuned_group_norm.default(*arguments)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.groups, ctx.eps, ctx.activation = groups, eps, activation
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        # Hooks on saved tensors may hand them back with other strides or less precision.
        intact = statistics.dtype == torch.float64 and x.shape == grad.shape
        if intact and not torch.is_grad_enabled() and _can_run([grad, x], [weight, bias]):
            grads = kernels.backward(grad, x, weight, bias, statistics, ctx.activation)
        else:
            tensors = widened(grad), widened(x), weight, bias
            grads = stock.backward(*tensors, ctx.groups, ctx.eps, ctx.activation)
        return cast(grads[0], x.dtype), *grads[1:], None, None, None


@sample_dims(TunedGroupNorm)
def _sample_dims(ctx: Any, dim: int) -> tuple[int, ...] | None:
    return (0, 0, 0) if dim == 0 else None


_OPERATORS.impl("tuned_group_norm", kernels.forward, "CompositeExplicitAutograd")


def _like_results(x: Tensor, weight: Tensor, bias: Tensor, groups: int, *_: Any) -> Any:
    return torch.empty_like(x), x.new_empty(x.shape[0], groups, 2, dtype=torch.float64)


torch.library.register_fake("eachgrad::tuned_group_norm", _like_results, lib=_OPERATORS)


def _can_run(data: list[Tensor], parameters: list[Tensor]) -> bool:
    return is_plain_eager(*data, *parameters) and kernels.suits(data, parameters)

"""Operations on each value alone: arithmetic, activations, casts and dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad import internals
from eachgrad.internals import tree_leaves, tree_map_only
from eachgrad.parallel.split_tensor import (
    SplitTensor,
    TorchFunction,
    name_of,
    part,
    rule,
    split_among,
)

_POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip copy copysign cos cosh div
    divide elu eq erf erfc erfinv exp exp2 expit expm1 fill floor floor_divide fmax fmin fmod frac
    ge gelu greater gt hardshrink hardsigmoid hardswish hardtanh _threshold threshold hypot isclose
    isfinite isinf isnan le leaky_relu lerp less log log10 log1p log2 log_sigmoid logaddexp
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mul
    multiply nan_to_num ne neg negative positive pow reciprocal relu relu6 remainder round rsqrt
    rsub selu sgn sigmoid sign silu sin sinc sinh softplus softshrink softsign sqrt square sub
    subtract tan tanh tanhshrink true_divide trunc xlogy zero
""".split()  # noqa: SIM905
_BINARY = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_IN_PLACE = {*(f"{name}_" for name in _POINTWISE), *(f"__i{name}__" for name in _BINARY)}
_OPERATORS = [
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")),
]


@rule(*_POINTWISE, *_IN_PLACE, *_OPERATORS)
def pointwise(func: TorchFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Broadcast as usual; the largest split operand, or the one written to, sets the partition."""
    name = name_of(func)
    in_place = name in _IN_PLACE or kwargs.get("inplace", False)
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    lead = operands[0] if in_place else max(split_among(operands), key=lambda x: x.numel())
    if not isinstance(lead, SplitTensor):
        return NotImplemented
    partition = lead.partition
    from_end = partition.dim - lead.ndim
    lengths = {x.shape[from_end] for x in operands if x.ndim >= -from_end}
    if not lengths <= {1, partition.size}:
        return NotImplemented

    def local(x: Tensor) -> Tensor:
        if x is lead:
            return lead.writable() if in_place else lead.local
        runs_along = x.ndim >= -from_end and x.shape[from_end] == partition.size
        return part(x, partition, x.ndim + from_end if runs_along else None, name)

    args, kwargs = tree_map_only(Tensor, local, (args, kwargs))
    result = func(*args, **kwargs)
    return lead if in_place else SplitTensor(result, partition.moved(result.ndim + from_end))


@rule("where")
def where(func: TorchFunction, condition: Tensor, input: Any, other: Any) -> Any:
    return pointwise(func, condition, input, other)


@rule("prelu")
def prelu(func: TorchFunction, input: Tensor, weight: Tensor) -> Any:
    slopes = weight.reshape([-1] + [1] * (input.ndim - 2))
    return torch.where(input > 0, input, input * slopes.to(input.dtype))


def _with_locals(func: TorchFunction, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(SplitTensor, lambda x: x._local, (args, kwargs))
    return func(*args, **kwargs)


@rule(
    *("dtype", "device", "layout", "requires_grad", "grad_fn", "is_leaf", "is_cuda", "is_cpu"),
    *("is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex", "is_inference"),
    *(
        "_version",
        "element_size",
        "get_device",
        "result_type",
        "new",
        "new_empty",
        "new_zeros",
        "new_ones",
    ),
    *("new_full", "new_tensor"),
)
def ask_the_shard(func: TorchFunction, /, *args: Any, **kwargs: Any) -> Any:
    return _with_locals(func, args, kwargs)


@rule("is_contiguous", "stride", "__hash__", "__format__")
def ask_the_whole(func: TorchFunction, /, *args: Any, **kwargs: Any) -> Any:
    """A shard's strides may differ between ranks, and the model's code must branch alike."""
    with internals.no_subclass_functions():
        return func(*args, **kwargs)


@rule(
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("contiguous", "clone", "detach", "data", "zeros_like", "ones_like", "full_like"),
    "empty_like",
)
def convert(func: TorchFunction, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Any tensor after the first gives only its type."""
    if not isinstance(input, SplitTensor):
        return _with_locals(func, (input, *args), kwargs)
    result = _with_locals(func, (input.local, *args), kwargs)
    if not isinstance(result, Tensor):
        return result
    is_alias = result is input.local or name_of(func) in ("detach", "data")
    return SplitTensor(result, input.partition, input if is_alias else None)


@rule("rand_like", "randn_like", "randint_like")
def draw_like(func: TorchFunction, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Every rank draws all the numbers, so that they are the ones that one process draws."""
    return func(input.new_empty(input.shape), *args, **kwargs)


@rule(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
def dropout(
    func: TorchFunction, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not training or p == 0:
        return input
    ranks_with_channels = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
    by_channel = ranks_with_channels.get(func) == input.ndim
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if by_channel else input.shape
    mask = func(input.new_ones(shape), p, training, True)
    return input.mul_(mask) if inplace else input * mask

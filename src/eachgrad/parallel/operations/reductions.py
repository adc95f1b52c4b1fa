"""Sums, extremes and moments, and operations that act along chosen dimensions."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.internals import tree_map_only
from eachgrad.parallel.operations.pointwise import pointwise
from eachgrad.parallel.reducing import Mode, reduce, reduce_local, remaining_dim
from eachgrad.parallel.split_tensor import SplitTensor, TorchFunction, name_of, rule
from eachgrad.precision import wide_dtype, widened

ReducedDims = int | Sequence[int] | None


def axes_of(x: Tensor, dim: ReducedDims) -> list[int]:
    """As PyTorch reads ``dim``: none means all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(range(x.ndim)[axis] for axis in listed)


@rule(reduce)
def _reduce(
    func: TorchFunction, x: SplitTensor, axes: list[int], mode: Mode, keepdim: bool
) -> Tensor:
    partition = x.partition
    if partition.dim in axes:
        return reduce_local(x.local, x.shape, axes, mode, keepdim, [partition.ranks])
    local = reduce_local(x.local, x.shape, axes, mode, keepdim, [])
    return SplitTensor(local, partition.moved(remaining_dim(partition.dim, axes, keepdim)))


@rule("sum", "mean", "prod", "amax", "amin")
def reduction(
    func: TorchFunction,
    input: Tensor,
    dim: ReducedDims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    mode = cast(Mode, name_of(func).removeprefix("a"))
    result = reduce(input if dtype is None else input.to(dtype), axes_of(input, dim), mode, keepdim)
    return result if dtype is None else result.to(dtype)


@rule("max", "min", "argmax", "argmin", "any", "all", "logsumexp")
def select_along(func: TorchFunction, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    name = name_of(func)
    if isinstance(dim, Tensor):
        return pointwise(func, input, dim)
    if dim is None and name in ("max", "min"):
        return reduce(input, None, cast(Mode, name))
    assert isinstance(input, SplitTensor)
    partition, axes = input.partition, axes_of(input, dim)
    if partition.dim not in axes:
        partition = partition.moved(remaining_dim(partition.dim, axes, keepdim))
        result = func(input.local, dim, keepdim)
        return tree_map_only(Tensor, lambda local: SplitTensor(local, partition), result)
    if name in ("any", "all"):
        return reduce(input != 0, axes, "max" if name == "any" else "min", keepdim)
    return NotImplemented


@rule("var", "std", "var_mean", "std_mean")
def moments(
    func: TorchFunction,
    input: Tensor,
    dim: ReducedDims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        unbiased = dim
        dim = None
    if input.is_complex():
        return NotImplemented
    name, axes = name_of(func), axes_of(input, dim)
    count = math.prod(input.shape[axis] for axis in axes)
    wide = widened(input)
    mean = wide.mean(axes, keepdim=True)
    freedom = max(count - (int(unbiased) if correction is None else correction), 0)
    spread = (wide - mean).square().sum(axes, keepdim) / freedom
    spread = (_root(spread) if name.startswith("std") else spread).to(input.dtype)
    return (spread, mean.reshape(spread.shape).to(input.dtype)) if "mean" in name else spread


@rule(torch.norm, Tensor.norm, torch.linalg.vector_norm)
def euclidean_norm(
    func: TorchFunction,
    input: Tensor,
    p: Any = 2,
    dim: ReducedDims = None,
    keepdim: bool = False,
    *,
    ord: Any = 2,
    out: None = None,
    dtype: Any = None,
) -> Any:
    if p not in (2, "fro") or ord != 2 or dtype is not None or input.is_complex():
        return NotImplemented
    wide = widened(input)
    return _root(wide.square().sum(axes_of(input, dim), keepdim)).to(input.dtype)


@rule(F.normalize)
def normalize(
    func: TorchFunction,
    input: Tensor,
    p: float = 2,
    dim: ReducedDims = 1,
    eps: float = 1e-12,
    out: Any = None,
) -> Any:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


@rule("softmax", "log_softmax", "cumsum", "cumprod", "glu")
def along_one_dim(func: TorchFunction, input: SplitTensor, dim: int | None, **options: Any) -> Any:
    name = name_of(func)
    if dim is None:
        return NotImplemented
    if axes_of(input, dim) != [input.partition.dim]:
        return SplitTensor(func(input.local, dim, **options), input.partition)
    if "softmax" not in name:
        return NotImplemented
    dtype = options.get("dtype") or input.dtype
    wide = input.to(wide_dtype(dtype))
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    weights = shifted.exp()
    total = weights.sum(dim, keepdim=True)
    return (weights / total if name == "softmax" else shifted - total.log()).to(dtype)


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as for PyTorch's norms and deviations."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)

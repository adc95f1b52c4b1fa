"""Views that need no communication: the split dimension only moves, or changes its unit."""

import math
from typing import Any

import torch
from torch import Tensor

from eachgrad.parallel.ranks import resized
from eachgrad.parallel.split_tensor import SplitTensor, TorchFunction, name_of, rule


def _outline(x: Tensor) -> Tensor:
    """A tensor with x's shape and no data, on which every rank meets the same errors."""
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


@rule("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(func: TorchFunction, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Works if some new dimension starts where the split one did, and no cut falls inside it."""
    args = tuple(_outline(arg) if isinstance(arg, Tensor) else arg for arg in args)
    target = func(_outline(input), *args, **kwargs)
    if not isinstance(input, SplitTensor):
        return input.reshape(target.shape)
    if target.dtype != input.dtype:
        return NotImplemented
    partition = input.partition
    # An empty batch is treated as a batch of one, which has the same geometry.
    old, new = ([max(size, 1) for size in x.shape] for x in (input, target))
    if math.prod(old) != math.prod(new):
        return NotImplemented
    outer, inner = math.prod(old[: partition.dim]), math.prod(old[partition.dim + 1 :])
    for dim in range(len(new)):
        scaled = partition.scaled(inner, math.prod(new[dim + 1 :]))
        if math.prod(new[:dim]) == outer and scaled and scaled.size == target.shape[dim]:
            start, stop = scaled.own
            local = input.local.reshape(resized(target.shape, dim, stop - start))
            return SplitTensor(local, scaled.moved(dim), view_of=input)
    return NotImplemented


@rule("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT")
def permute(func: TorchFunction, input: SplitTensor, /, *args: Any, **kwargs: Any) -> Any:
    partition = input.partition
    marker = torch.empty(resized([1] * input.ndim, partition.dim, 2), device="meta")
    dim = func(marker, *args, **kwargs).shape.index(2)
    return SplitTensor(func(input.local, *args, **kwargs), partition.moved(dim), view_of=input)


@rule("expand", "expand_as", "broadcast_to", "repeat")
def expand(func: TorchFunction, input: Tensor, /, *args: Any) -> Any:
    args = tuple(_outline(arg) if isinstance(arg, Tensor) else arg for arg in args)
    shape = func(_outline(input), *args).shape
    if not isinstance(input, SplitTensor):
        return input.expand(shape)
    partition = input.partition
    dim = partition.dim + len(shape) - input.ndim
    if shape[dim] != partition.size:
        return NotImplemented
    if name_of(func) == "repeat":
        return SplitTensor(input.local.repeat(*args), partition.moved(dim))
    local = input.local.expand(resized(shape, dim, input.local.shape[partition.dim]))
    return SplitTensor(local, partition.moved(dim), view_of=input)


@rule("repeat_interleave")
def repeat_interleave(func: TorchFunction, input: Tensor, repeats: Any, dim: int) -> Any:
    if not isinstance(input, SplitTensor) or not isinstance(repeats, int) or repeats < 1:
        return NotImplemented
    partition = input.partition
    scaled = partition.scaled(repeats if range(input.ndim)[dim] == partition.dim else 1)
    assert scaled is not None
    return SplitTensor(func(input.local, repeats, dim), scaled)

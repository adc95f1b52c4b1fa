"""Normalisation whose statistics span ranks. Only the statistics are sent."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.nn.functional import group_norm as local_group_norm
from eachgrad.parallel.collectives import fork, tabulate
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.split_tensor import SplitTensor, TorchFunction, part, rule, split_among
from eachgrad.precision import widened


@rule("group_norm")
def group_norm(
    func: TorchFunction,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    channels = input.shape[1]
    if channels % num_groups or any(
        t is not None and t.shape != (channels,) for t in (weight, bias)
    ):
        raise InvalidArgument(
            f"group_norm: the {channels} channels of input {list(input.shape)} must divide into "
            f"{num_groups} groups, and match the layer's num_channels."
        )
    affine = split_among(weight, bias)
    partition = affine[0].partition.moved(1) if affine else split_among(input)[0].partition
    x = part(input, partition, partition.dim, "group_norm")
    weight, bias = (
        None if t is None else part(t, partition, 0 if partition.dim == 1 else None, "group_norm")
        for t in (weight, bias)
    )
    width = channels // num_groups
    if partition.dim == 0 or (partition.dim == 1 and partition.scaled(1, width)):
        return SplitTensor(local_group_norm(x, x.shape[1] // width, weight, bias, eps), partition)
    return SplitTensor(
        _spanning_group_norm(x, partition, num_groups, width, weight, bias, eps), partition
    )


def _spanning_group_norm(
    x: Tensor,
    partition: Partition,
    groups: int,
    width: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Merge the means and variances of cells (Chan et al. 1979), in one all-reduce.

    A cell is a rank's rows of one group, or under a channel split one channel. Only the centred
    input is kept for the backward pass, so this needs no more memory than the stock layer.
    """
    ranks, batch, by_channel = partition.ranks, len(x), partition.dim == 1
    wide = widened(x)
    cell_count = x.shape[1] if by_channel else groups
    cells = wide.reshape(batch, cell_count, x.shape[1:].numel() // cell_count)
    pivots = cells.detach().mean(2, keepdim=True)
    centred = cells - pivots
    drifts = centred.mean(2, keepdim=True)
    variances = centred.square().mean(2, keepdim=True) - drifts.square()
    moments = torch.stack([pivots + drifts, variances], 3)  # [N, cells, 1, 2]

    if by_channel:
        table = tabulate(moments, ranks, 1, partition.own[0], partition.size).view(
            batch, groups, width, 2
        )
        shares = table.new_full((width,), 1 / width)
    else:
        table = tabulate(moments, ranks, 2, ranks.rank, ranks.size)
        shares = table.new_tensor(
            [(stop - start) / partition.size for start, stop in partition.spans]
        )
    means, variances = fork(table, ranks).unbind(3)  # [N, groups, cells in a group]
    mean = (means * shares).sum(2, keepdim=True)
    variance = ((variances + (means - mean).square()) * shares).sum(2, keepdim=True)

    def for_each_channel(by_group: Tensor) -> Tensor:
        values = by_group.expand(batch, groups, width).reshape(batch, groups * width)
        return values[:, slice(*partition.own)] if by_channel else values

    scale = for_each_channel((variance + eps).rsqrt())
    scale = scale if weight is None else scale * weight
    origin = pivots.squeeze(2) if by_channel else for_each_channel(pivots)
    shift = (origin - for_each_channel(mean)) * scale
    shift = shift if bias is None else shift + bias
    column = (*scale.shape, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(column), centred.view(x.shape), scale.view(column)).to(x.dtype)


@rule(F.instance_norm)
def instance_norm(
    func: TorchFunction,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(func, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        return NotImplemented
    return group_norm(func, input, input.shape[1], weight, bias, eps)


@rule(F.batch_norm)
def batch_norm(
    func: TorchFunction,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training or not isinstance(input, SplitTensor):
        return NotImplemented
    partition = input.partition
    mean, variance, weight, bias = [
        None if t is None else part(t, partition, 0 if partition.dim == 1 else None, "batch_norm")
        for t in (running_mean, running_var, weight, bias)
    ]
    local = F.batch_norm(input.local, mean, variance, weight, bias, False, momentum, eps)
    return SplitTensor(local, partition)


@rule("layer_norm")
def layer_norm(
    func: TorchFunction,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    first = input.ndim - len(normalized_shape)
    if not isinstance(input, SplitTensor) or input.shape[first:] != tuple(normalized_shape):
        return NotImplemented
    partition = input.partition
    if partition.dim < first:
        affine = (
            None if t is None else part(t, partition, None, "layer_norm") for t in (weight, bias)
        )
        return SplitTensor(func(input.local, normalized_shape, *affine, eps), partition)
    axes = list(range(first, input.ndim))
    wide = widened(input)
    centred = wide - wide.mean(axes, keepdim=True)
    result = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(input.dtype)

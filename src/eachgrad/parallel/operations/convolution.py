"""Convolutions and transposed convolutions, split by rows or by channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.parallel.collectives import exchange, fork, pad_along, tabulate, take
from eachgrad.parallel.halo import saving_in_pieces
from eachgrad.parallel.operations.windows import crop, per_dimension
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Holdings, Spans, resized
from eachgrad.parallel.split_tensor import (
    SplitTensor,
    TorchFunction,
    fetch,
    name_of,
    part,
    rule,
    split_among,
    whole,
)


@dataclass(frozen=True)
class _ConvSettings:
    """A convolution's settings, with one entry for each spatial dimension."""

    func: TorchFunction
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] | None = None  # None unless it is transposed

    @property
    def name(self) -> str:
        return name_of(self.func)

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        extra = {"output_padding": self.output_padding} if self.transposed else {}
        result: Tensor = self.func(
            *(x, weight, bias, self.stride, self.padding),
            **{"dilation": self.dilation, "groups": self.groups, **extra},
        )
        return result


@rule("conv1d", "conv2d", "conv3d")
def conv(
    func: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    rank = weight.ndim - 2
    stride, dilation = per_dimension(stride, rank), per_dimension(dilation, rank)
    if padding == "same" and set(stride) == {1}:
        totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        if any(total % 2 for total in totals):
            input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    elif isinstance(padding, str):
        if padding != "valid":
            return NotImplemented
        padding = 0
    settings = _ConvSettings(func, stride, per_dimension(padding, rank), dilation, groups)
    return _convolve(settings, input, weight, bias)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    func: TorchFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    stride, padding, dilation, output_padding = (
        per_dimension(value, weight.ndim - 2)
        for value in (stride, padding, dilation, output_padding)
    )
    settings = _ConvSettings(func, stride, padding, dilation, groups, output_padding)
    return _convolve(settings, input, weight, bias)


def _convolve(conv: _ConvSettings, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if x.ndim == weight.ndim - 1:
        result = _convolve(conv, x.unsqueeze(0), weight, bias)
        return result if result is NotImplemented else result.squeeze(0)
    channels = len(weight) if conv.transposed else weight.shape[1] * conv.groups
    if x.ndim != weight.ndim or x.shape[1] != channels or len(weight) % conv.groups:
        raise InvalidArgument(
            f"{conv.name}: weight {list(weight.shape)} in {conv.groups} groups needs an input of "
            f"[N, {channels}] and {weight.ndim - 2} spatial dimensions, not {list(x.shape)}."
        )
    if isinstance(weight, SplitTensor):
        is_by_channel = weight.partition.dim < 2
        return _by_channels(conv, x, weight, bias) if is_by_channel else NotImplemented
    if not isinstance(x, SplitTensor):
        return NotImplemented
    partition = x.partition
    if partition.dim == 1:  # cut a whole weight so that the input can stay where it is
        dim = 0 if conv.transposed or conv.groups > 1 else 1
        cuts = partition.scaled(weight.shape[dim], channels) or Partition.usual(
            partition.ranks, 0, len(weight)
        )
        if not cuts.narrowest:
            return NotImplemented
        return _by_channels(
            conv, x, SplitTensor(take(weight, cuts.moved(dim)), cuts.moved(dim)), bias
        )
    weight = fork(weight, partition.ranks)
    bias = None if bias is None else part(bias, partition, None, conv.name)
    if partition.dim == 0:
        return SplitTensor(conv(x.local, weight, bias), partition)
    return _by_rows(conv, x, weight, bias)


def _by_rows(conv: _ConvSettings, x: SplitTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each rank fetches the input rows that its output rows read; those past the edge are zero."""
    partition, axis = x.partition, x.partition.dim - 2
    stride, padding = conv.stride[axis], conv.padding[axis]
    reach = conv.dilation[axis] * (weight.shape[partition.dim] - 1) + 1
    unpadded = replace(conv, padding=resized(conv.padding, axis, 0))
    if conv.output_padding is None:
        size = (partition.size + 2 * padding - reach) // stride + 1
        halo = (reach - stride + 1) // 2
    else:
        size = (partition.size - 1) * stride - 2 * padding + reach + conv.output_padding[axis]
        halo = -(-reach // stride) // 2
        unpadded = replace(unpadded, output_padding=resized(conv.output_padding, axis, 0))
    output = partition.resized(max(size, 0), conv.name)
    partition.check_halo(halo, conv.name)

    def reads(first: int, end: int) -> tuple[int, int]:
        if not conv.transposed:
            return first * stride - padding, (end - 1) * stride - padding + reach
        # Input row i writes the rows from i × stride − padding on. Those must also cover both
        # ends of the range, which a kernel shorter than the stride might skip.
        first, last = first + padding, end - 1 + padding
        start = min(-((reach - 1 - first) // stride), first // stride)
        return start, max(last // stride, -((reach - 1 - last) // stride)) + 1

    wanted = tuple((reads(*span),) for span in output.spans)
    rows, (start, _) = fetch(x, wanted), reads(*output.own)
    with saving_in_pieces(rows, start, x.local, partition):
        result = unpadded(rows, weight, bias)
    first, end = output.own
    skipped = first + padding - start * stride if conv.transposed else 0
    return SplitTensor(crop(result, partition.dim, skipped, end - first), output)


def _by_channels(
    conv: _ConvSettings, x: Tensor, weight: SplitTensor, bias: Tensor | None
) -> Tensor:
    """Fetch the input channels that this rank's weights read, and send on what they write.

    A weight is ``[groups × a, b, *kernel]``, where a counts a group's outputs and b its inputs, or
    the reverse if it is transposed. A cut inside a group's a is filled out with zeros.
    """
    cuts, local, groups = weight.partition, weight.local, conv.groups
    ranks, a, b = cuts.ranks, len(weight) // groups, weight.shape[1]
    along_a: list[Spans] = []
    along_b: list[Spans] = []
    for start, stop in cuts.spans:
        if cuts.dim == 1:
            along_a.append(((0, groups * a),))
            along_b.append(tuple((g * b + start, g * b + stop) for g in range(groups)))
        else:
            first, end = start // a, -(-stop // a)
            along_a.append(((start, stop) if groups == 1 else (first * a, end * a),))
            along_b.append(((first * b, end * b),))
    if cuts.dim == 0 and groups > 1:
        ((low, high),), (start, stop) = along_a[ranks.rank], cuts.own
        conv = replace(conv, groups=(high - low) // a)
        if cuts.scaled(1, a) is None:
            local = pad_along(local, 0, start - low, high - stop)
    reads, writes = (along_a, along_b) if conv.transposed else (along_b, along_a)
    output = Partition.usual(ranks, 1, groups * (b if conv.transposed else a))
    x = _channels(x, cuts, tuple(reads), conv.name)
    if tuple(writes) == output.holdings:
        own_bias = None if bias is None else part(bias, output, 0, conv.name)
        return SplitTensor(conv(x, local, own_bias), output)
    partial = conv(x, local, None)
    result: Tensor
    if output.narrowest:
        result = SplitTensor(exchange(partial, ranks, 1, tuple(writes), output.holdings), output)
    else:
        result = tabulate(partial, ranks, 1, writes[ranks.rank][0][0], output.size)
    if bias is None:
        return result
    return result + bias.to(result.dtype).reshape(-1, *[1] * (result.ndim - 2))


def _channels(x: Tensor, cuts: Partition, reads: Holdings, name: str) -> Tensor:
    if (split := split_among(x)) and split[0].partition.dim == 1:
        return fetch(split[0], reads)
    x, partition = whole(x, name), Partition.usual(cuts.ranks, 1, x.shape[1])
    if reads == partition.everything:
        return fork(x, cuts.ranks)
    if reads == partition.holdings:
        return take(x, partition)
    x = fork(x, cuts.ranks)
    return torch.cat([x[:, start:stop] for start, stop in reads[cuts.ranks.rank]], 1)

"""Slicing, joining and padding. Along the split dimension, only rows that change rank are sent."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.parallel.collectives import all_sum, exchange, fork, pad_along
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Spans, resized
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


def pick_rows(x: SplitTensor, rows: Sequence[int]) -> Tensor:
    """Index the split dimension. Rows out of range are zero, and too few to split come whole."""
    partition = Partition.usual(x.partition.ranks, x.partition.dim, len(rows))
    if not partition.narrowest:
        start, stop = x.partition.own
        wanted_rows = torch.tensor(rows, dtype=torch.long, device=x.device)
        nearest = wanted_rows.clamp(start, stop - 1)
        is_elsewhere = (nearest != wanted_rows).view(
            resized([1] * x.ndim, partition.dim, len(rows))
        )
        own = x.local.index_select(partition.dim, nearest - start).masked_fill(is_elsewhere, 0)
        return all_sum(own, partition.ranks)
    wanted = tuple(_runs(rows[start:stop]) for start, stop in partition.spans)
    local = fetch(x, wanted)
    return SplitTensor(local.clone() if local is x.local else local, partition)


def _runs(rows: Sequence[int]) -> Spans:
    runs: list[tuple[int, int]] = []
    for row in rows:
        start = runs.pop()[0] if runs and runs[-1][1] == row else row
        runs.append((start, row + 1))
    return tuple(runs)


@rule("__getitem__")
def getitem(func: TorchFunction, input: Tensor, index: Any) -> Any:
    entries = list(index) if isinstance(index, tuple) else [index]
    is_basic = all(e is None or e is ... or type(e) in (int, slice) for e in entries)
    if not isinstance(input, SplitTensor) or not is_basic:
        return NotImplemented
    torch.empty(input.shape, device="meta")[index]  # a bad index fails on every rank
    missing = [slice(None)] * (input.ndim - sum(type(e) in (int, slice) for e in entries))
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = missing
    partition = input.partition
    position = [i for i, entry in enumerate(entries) if entry is not None][partition.dim]
    chosen, entries[position] = entries[position], slice(None)
    dim = sum(type(entry) is not int for entry in entries[:position])
    view = SplitTensor(input.local[tuple(entries)], partition.moved(dim), view_of=input)
    rows = range(partition.size)[chosen]
    if rows == range(partition.size):
        return view
    picked = pick_rows(view, [rows] if isinstance(rows, int) else rows)
    if isinstance(picked, SplitTensor) and isinstance(rows, int):  # on a mesh of one rank
        picked = picked.full_tensor()
    input.stands_for_view(picked.local if isinstance(picked, SplitTensor) else picked, "Slicing")
    return picked.squeeze(dim) if isinstance(rows, int) else picked


def _along(x: Tensor, dim: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[dim], index)]


@rule("narrow")
def narrow(func: TorchFunction, input: Tensor, dim: int, start: int, length: int) -> Any:
    func(torch.empty(input.shape, device="meta"), dim, start, length)
    start += input.shape[dim] if start < 0 else 0
    return _along(input, dim, slice(start, start + length))


@rule("select")
def select(func: TorchFunction, input: Tensor, dim: int, index: int) -> Any:
    return _along(input, dim, index)


@rule("unbind")
def unbind(func: TorchFunction, input: Tensor, dim: int = 0) -> Any:
    return tuple(_along(input, dim, index) for index in range(input.shape[dim]))


@rule("chunk", "split", "split_with_sizes")
def split(func: TorchFunction, input: Tensor, sizes: Any, /, dim: int = 0) -> Any:
    pieces = func(torch.empty(input.shape, device="meta"), sizes, dim)
    stops = accumulate(lengths := [piece.shape[dim] for piece in pieces])
    return tuple(
        _along(input, dim, slice(stop - length, stop))
        for stop, length in zip(stops, lengths, strict=True)
    )


@rule("cat", "concat")
def cat(func: TorchFunction, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = max(split_among(tensors), key=lambda x: x.numel())
    partition, dim = lead.partition, range(lead.ndim)[dim]
    if any(resized(x.shape, dim, 0) != resized(lead.shape, dim, 0) for x in tensors):
        return NotImplemented
    if dim != partition.dim:
        return SplitTensor(
            func([part(x, partition, partition.dim, "cat") for x in tensors], dim), partition
        )
    parts, held, offset = [], [], 0
    for x in tensors:
        aligned = isinstance(x, SplitTensor) and x.partition.dim == dim
        own = x.partition if aligned else Partition.usual(partition.ranks, dim, x.shape[dim])  # type: ignore[attr-defined]
        spans = own.spans
        if own.narrowest:
            parts.append(part(x, own, dim, "cat"))
        else:  # too short to split, so the first rank supplies it and the others add zeros
            is_copy = x.new_full((), partition.ranks.rank > 0, dtype=torch.bool)
            parts.append(fork(whole(x, "cat"), partition.ranks).masked_fill(is_copy, 0))
            spans = [(0, own.size)] * len(spans)
        held.append([(start + offset, stop + offset) for start, stop in spans])
        offset += own.size
    joined = Partition.usual(partition.ranks, dim, offset)
    holdings = tuple(zip(*held, strict=True))
    return SplitTensor(
        exchange(func(parts, dim), partition.ranks, dim, holdings, joined.holdings), joined
    )


@rule("stack")
def stack(func: TorchFunction, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("flip")
def flip(func: TorchFunction, input: SplitTensor, /, *listed: Any, dims: Any = ()) -> Any:
    given = listed[0] if listed and not isinstance(listed[0], int) else listed or dims
    axes = [range(input.ndim)[dim] for dim in ([given] if isinstance(given, int) else given)]
    partition = input.partition
    flipped = input.local.flip(axes)
    if partition.dim not in axes:
        return SplitTensor(flipped, partition)
    held = tuple(
        ((partition.size - stop, partition.size - start),) for start, stop in partition.spans
    )
    return SplitTensor(
        exchange(flipped, partition.ranks, partition.dim, held, partition.holdings), partition
    )


@rule("roll")
def roll(func: TorchFunction, input: SplitTensor, shifts: Any, dims: Any) -> Any:
    shifts, dims = ([value] if isinstance(value, int) else value for value in (shifts, dims))
    if not dims or len(dims) != len(shifts):
        return NotImplemented
    partition = input.partition
    across = [range(input.ndim)[dim] == partition.dim for dim in dims]
    local = input.local.roll([0 if a else s for s, a in zip(shifts, across, strict=True)], dims)
    shift = sum(s for s, a in zip(shifts, across, strict=True) if a)
    rows = [(row - shift) % partition.size for row in range(partition.size)]
    return (
        pick_rows(SplitTensor(local, partition), rows) if shift else SplitTensor(local, partition)
    )


@rule(F.pad)
def pad(
    func: TorchFunction,
    input: SplitTensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Any:
    partition, sides = input.partition, list(pad)
    at = 2 * (input.ndim - 1 - partition.dim)
    before, after = sides[at : at + 2] or (0, 0)
    sides[at : at + 2] = [0, 0] if at < len(sides) else []
    padded = SplitTensor(func(input.local, sides, mode, value), partition)
    if before == after == 0:
        return padded
    # Padding the row numbers, counted from 1, shows where each row of the result comes from.
    numbers = torch.arange(1, partition.size + 1, dtype=torch.float64, device="cpu")[None]
    rows = (func(numbers, (before, after), mode)[0].long() - 1).tolist()
    result = pick_rows(padded, rows)
    if mode != "constant" or not value:
        return result
    shape = resized([1] * input.ndim, partition.dim, partition.size)
    is_border = pad_along(input.new_zeros(shape, dtype=torch.bool), partition.dim, before, after, 1)
    return result.masked_fill(is_border, value)


@rule("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(func: TorchFunction, input: SplitTensor, factor: int) -> Any:
    """Whole blocks of rows, or of channels, become single indices of the other."""
    partition, name = input.partition, name_of(func)
    size = func(torch.empty(input.shape, device="meta"), factor).shape[partition.dim]
    if size >= partition.size:
        target = partition.scaled(size, partition.size)
        assert target is not None
        return SplitTensor(func(input.local, factor), target)
    target = partition.resized(size, name)
    source = target.scaled(partition.size, size)
    assert source is not None
    return SplitTensor(func(fetch(input, source.holdings), factor), target)

"""Slicing, joining and padding. Along the split dimension, only rows that change rank are sent."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.parallel._collectives import all_sum, exchange, fork, pad_along
from eachgrad.parallel._layout import Layout
from eachgrad.parallel._ranks import Spans, resized
from eachgrad.parallel._split_tensor import (
    Operation,
    SplitTensor,
    fetch,
    name_of,
    part,
    rule,
    split_among,
    whole,
)


def pick_rows(x: SplitTensor, rows: Sequence[int]) -> Tensor:
    """Index the split dimension. Rows out of range are zero, and too few to split come whole."""
    layout = Layout.usual(x.split_layout.ranks, x.split_layout.dim, len(rows))
    if not layout.narrowest:
        start, stop = x.split_layout.own
        wanted_rows = torch.tensor(rows, dtype=torch.long, device=x.device)
        nearest = wanted_rows.clamp(start, stop - 1)
        is_elsewhere = (nearest != wanted_rows).view(resized([1] * x.ndim, layout.dim, len(rows)))
        own = x.local.index_select(layout.dim, nearest - start).masked_fill(is_elsewhere, 0)
        return all_sum(own, layout.ranks)
    wanted = tuple(_runs(rows[start:stop]) for start, stop in layout.spans)
    local = fetch(x, wanted)
    return SplitTensor(local.clone() if local is x.local else local, layout)


def _runs(rows: Sequence[int]) -> Spans:
    runs: list[tuple[int, int]] = []
    for row in rows:
        start = runs.pop()[0] if runs and runs[-1][1] == row else row
        runs.append((start, row + 1))
    return tuple(runs)


@rule("__getitem__")
def getitem(func: Operation, input: Tensor, index: Any) -> Any:
    entries = list(index) if isinstance(index, tuple) else [index]
    is_basic = all(e is None or e is ... or type(e) in (int, slice) for e in entries)
    if not isinstance(input, SplitTensor) or not is_basic:
        return NotImplemented
    torch.empty(input.shape, device="meta")[index]  # a bad index fails on every rank
    missing = [slice(None)] * (input.ndim - sum(type(e) in (int, slice) for e in entries))
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = missing
    layout = input.split_layout
    position = [i for i, entry in enumerate(entries) if entry is not None][layout.dim]
    chosen, entries[position] = entries[position], slice(None)
    dim = sum(type(entry) is not int for entry in entries[:position])
    view = SplitTensor(input.local[tuple(entries)], layout.moved(dim), view_of=input)
    rows = range(layout.size)[chosen]
    if rows == range(layout.size):
        return view
    picked = pick_rows(view, [rows] if isinstance(rows, int) else rows)
    if isinstance(picked, SplitTensor) and isinstance(rows, int):  # on a mesh of one rank
        picked = picked.full_tensor()
    input.stands_for_view(picked.local if isinstance(picked, SplitTensor) else picked, "Slicing")
    return picked.squeeze(dim) if isinstance(rows, int) else picked


def _along(x: Tensor, dim: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[dim], index)]


@rule("narrow")
def narrow(func: Operation, input: Tensor, dim: int, start: int, length: int) -> Any:
    func(torch.empty(input.shape, device="meta"), dim, start, length)
    start += input.shape[dim] if start < 0 else 0
    return _along(input, dim, slice(start, start + length))


@rule("select")
def select(func: Operation, input: Tensor, dim: int, index: int) -> Any:
    return _along(input, dim, index)


@rule("unbind")
def unbind(func: Operation, input: Tensor, dim: int = 0) -> Any:
    return tuple(_along(input, dim, index) for index in range(input.shape[dim]))


@rule("chunk", "split", "split_with_sizes")
def split(func: Operation, input: Tensor, sizes: Any, /, dim: int = 0) -> Any:
    pieces = func(torch.empty(input.shape, device="meta"), sizes, dim)
    stops = accumulate(lengths := [piece.shape[dim] for piece in pieces])
    return tuple(
        _along(input, dim, slice(stop - length, stop))
        for stop, length in zip(stops, lengths, strict=True)
    )


@rule("cat", "concat")
def cat(func: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = max(split_among(tensors), key=lambda x: x.numel())
    layout, dim = lead.split_layout, range(lead.ndim)[dim]
    if any(resized(x.shape, dim, 0) != resized(lead.shape, dim, 0) for x in tensors):
        return NotImplemented
    if dim != layout.dim:
        return SplitTensor(func([part(x, layout, layout.dim, "cat") for x in tensors], dim), layout)
    parts, held, offset = [], [], 0
    for x in tensors:
        aligned = isinstance(x, SplitTensor) and x.split_layout.dim == dim
        own = x.split_layout if aligned else Layout.usual(layout.ranks, dim, x.shape[dim])  # type: ignore[attr-defined]
        spans = own.spans
        if own.narrowest:
            parts.append(part(x, own, dim, "cat"))
        else:  # too short to split, so the first rank supplies it and the others add zeros
            is_copy = x.new_full((), layout.ranks.rank > 0, dtype=torch.bool)
            parts.append(fork(whole(x, "cat"), layout.ranks).masked_fill(is_copy, 0))
            spans = [(0, own.size)] * len(spans)
        held.append([(start + offset, stop + offset) for start, stop in spans])
        offset += own.size
    joined = Layout.usual(layout.ranks, dim, offset)
    holdings = tuple(zip(*held, strict=True))
    return SplitTensor(
        exchange(func(parts, dim), layout.ranks, dim, holdings, joined.holdings), joined
    )


@rule("stack")
def stack(func: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("flip")
def flip(func: Operation, input: SplitTensor, /, *listed: Any, dims: Any = ()) -> Any:
    given = listed[0] if listed and not isinstance(listed[0], int) else listed or dims
    axes = [range(input.ndim)[dim] for dim in ([given] if isinstance(given, int) else given)]
    layout = input.split_layout
    flipped = input.local.flip(axes)
    if layout.dim not in axes:
        return SplitTensor(flipped, layout)
    held = tuple(((layout.size - stop, layout.size - start),) for start, stop in layout.spans)
    return SplitTensor(exchange(flipped, layout.ranks, layout.dim, held, layout.holdings), layout)


@rule("roll")
def roll(func: Operation, input: SplitTensor, shifts: Any, dims: Any) -> Any:
    shifts, dims = ([value] if isinstance(value, int) else value for value in (shifts, dims))
    if not dims or len(dims) != len(shifts):
        return NotImplemented
    layout = input.split_layout
    across = [range(input.ndim)[dim] == layout.dim for dim in dims]
    local = input.local.roll([0 if a else s for s, a in zip(shifts, across, strict=True)], dims)
    shift = sum(s for s, a in zip(shifts, across, strict=True) if a)
    rows = [(row - shift) % layout.size for row in range(layout.size)]
    return pick_rows(SplitTensor(local, layout), rows) if shift else SplitTensor(local, layout)


@rule(F.pad)
def pad(
    func: Operation,
    input: SplitTensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Any:
    layout, sides = input.split_layout, list(pad)
    at = 2 * (input.ndim - 1 - layout.dim)
    before, after = sides[at : at + 2] or (0, 0)
    sides[at : at + 2] = [0, 0] if at < len(sides) else []
    padded = SplitTensor(func(input.local, sides, mode, value), layout)
    if before == after == 0:
        return padded
    # Padding the row numbers, counted from 1, shows where each row of the result comes from.
    numbers = torch.arange(1, layout.size + 1, dtype=torch.float64, device="cpu")[None]
    rows = (func(numbers, (before, after), mode)[0].long() - 1).tolist()
    result = pick_rows(padded, rows)
    if mode != "constant" or not value:
        return result
    shape = resized([1] * input.ndim, layout.dim, layout.size)
    is_border = pad_along(input.new_zeros(shape, dtype=torch.bool), layout.dim, before, after, 1)
    return result.masked_fill(is_border, value)


@rule("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(func: Operation, input: SplitTensor, factor: int) -> Any:
    """Whole blocks of rows, or of channels, become single indices of the other."""
    layout, name = input.split_layout, name_of(func)
    size = func(torch.empty(input.shape, device="meta"), factor).shape[layout.dim]
    if size >= layout.size:
        target = layout.scaled(size, layout.size)
        assert target is not None
        return SplitTensor(func(input.local, factor), target)
    target = layout.resized(size, name)
    source = target.scaled(layout.size, size)
    assert source is not None
    return SplitTensor(func(fetch(input, source.holdings), factor), target)

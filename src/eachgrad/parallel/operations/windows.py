"""Pooling and resizing, where an output row reads a few neighbouring input rows."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.parallel.ranks import resized
from eachgrad.parallel.split_tensor import SplitTensor, TorchFunction, fetch, name_of, rule
from eachgrad.precision import wide_dtype

_PROBE_ROWS = 256  # how many input rows are traced through a resize at once
_PROBE_WIDTH = 2  # PyTorch's antialiased resize is wrong on an image one pixel wide


def per_dimension(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def crop(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x if length == x.shape[dim] else x.narrow(dim, start, length).contiguous()


@rule("max_pool1d", "max_pool2d", "max_pool3d")
def max_pool(
    func: TorchFunction,
    input: SplitTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        return NotImplemented
    geometry = (kernel_size, stride or kernel_size, padding, dilation)
    return _pool(lambda x: func(x, *geometry, ceil_mode), name_of(func), input, geometry, ceil_mode)


@rule("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(
    func: TorchFunction,
    input: SplitTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *divisor: Any,
    **options: Any,
) -> Any:
    window = (kernel_size, stride or kernel_size, padding)

    def pool(x: Tensor) -> Any:
        return func(x, *window, ceil_mode, *divisor, **options)

    return _pool(pool, name_of(func), input, (*window, 1), ceil_mode)


def _pool(
    pool: Callable[[Tensor], Tensor],
    name: str,
    x: SplitTensor,
    geometry: Sequence[Any],
    ceil_mode: bool,
) -> Any:
    """Pool a stretch of rows with the operation's own padding, and drop what false edges touch.

    The stretch starts at a multiple of the stride, so that its windows are the whole image's.
    """
    partition, rank = x.partition, int(name[-2])
    axis = partition.dim - (x.ndim - rank)
    if axis < 0:
        return SplitTensor(pool(x.local), partition)
    kernel, stride, padding, dilation = (per_dimension(value, rank)[axis] for value in geometry)
    reach, size = dilation * (kernel - 1) + 1, partition.size
    count = (size + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    count -= ceil_mode and (count - 1) * stride >= size + padding
    output = partition.resized(max(count, 0), name)
    partition.check_halo((reach - stride + 1) // 2, name)
    stretches = []
    for first, end in output.spans:
        start = max(min(first * stride - padding, size - reach), 0) // stride * stride
        stop = min(max((end - 1) * stride - padding, start) + reach, size)
        stretches.append(((start, stop),))
    first, end = output.own
    skipped = stretches[partition.ranks.rank][0][0] // stride
    local = pool(fetch(x, tuple(stretches)))
    return SplitTensor(crop(local, partition.dim, first - skipped, end - first), output)


@rule(*(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
def adaptive_pool(
    func: TorchFunction, input: SplitTensor, output_size: Any, return_indices: bool = False
) -> Any:
    name, partition = name_of(func), input.partition
    rank = int(name[-2])
    axis = partition.dim - (input.ndim - rank)
    if return_indices or func is torch.adaptive_max_pool1d:
        return NotImplemented
    if axis < 0:
        return SplitTensor(func(input.local, output_size), partition)
    if "max" in name:  # its gradient goes to the first of tied maxima, wherever that lies
        return NotImplemented
    sizes = per_dimension(output_size, rank)
    count, sizes[axis] = sizes[axis] or partition.size, input.local.shape[partition.dim]
    sizes = [size or old for size, old in zip(sizes, input.shape[-rank:], strict=True)]
    pooled = SplitTensor(func(input.local, sizes), partition)
    if count == 1:
        return pooled.mean(partition.dim, keepdim=True)
    return _mix_rows(pooled, name, 1, (("size", count), ("mode", "area")))


@rule(F.interpolate)
def interpolate(
    func: TorchFunction,
    input: SplitTensor,
    size: Any = None,
    scale_factor: Any = None,
    **options: Any,
) -> Any:
    """Every mode is separable: resize the other dimensions here, then mix rows."""
    partition, rank = input.partition, input.ndim - 2
    axis = partition.dim - 2
    if axis < 0:
        return SplitTensor(func(input.local, size, scale_factor, **options), partition)
    key, given = ("scale_factor", scale_factor) if size is None else ("size", size)
    values = per_dimension(given, rank)
    if (size is None) == (scale_factor is None) or len(values) != rank:
        return NotImplemented
    if not input.is_floating_point():  # two passes would round twice
        return NotImplemented
    unchanged = [1.0] * rank if size is None else [_PROBE_WIDTH] * rank
    across = tuple(values[axis] if i == axis else unchanged[i] for i in range(rank))
    values[axis] = 1.0 if size is None else input.local.shape[partition.dim]
    local = func(input.local, **{key: values}, **options)
    settings = ((key, across), *options.items())
    return _mix_rows(SplitTensor(local, partition), "interpolate", rank, settings)


def _mix_rows(x: SplitTensor, name: str, rank: int, settings: tuple[Any, ...]) -> Tensor:
    partition = x.partition
    dtype = wide_dtype(x.dtype) if x.is_floating_point() else torch.float32
    axis = partition.dim - 2 if rank > 1 else 0
    sources, weights = _row_taps(partition.size, rank, axis, settings, dtype)
    output = partition.resized(len(sources), name)
    wanted = tuple(
        ((int(sources[first:end].min()), int(sources[first:end].max()) + 1),)
        for first, end in output.spans
    )
    rows = fetch(x, wanted)
    own = slice(*output.own)
    taps = (sources[own] - wanted[partition.ranks.rank][0][0]).to(x.device)
    if weights.shape[1] == 1 and bool((weights == 1).all()):
        return SplitTensor(rows.index_select(partition.dim, taps[:, 0]), output)
    column = resized([1] * x.ndim, partition.dim, -1)
    terms = (
        rows.index_select(partition.dim, tap) * weight.view(column)
        for tap, weight in zip(taps.T, weights[own].to(x.device).T.contiguous(), strict=True)
    )
    return SplitTensor(sum(terms, next(terms)).to(x.dtype), output)


@lru_cache(maxsize=64)
def _row_taps(
    size: int, rank: int, axis: int, settings: tuple[Any, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The input rows that each output row reads, and their weights: both ``[rows, taps]``.

    They are read off PyTorch's own resize of one-hot images, so they follow its rounding.
    """
    found = []
    for start in range(0, size, _PROBE_ROWS):
        one_hot = F.one_hot(torch.arange(start, min(start + _PROBE_ROWS, size), device="cpu"), size)
        lines = one_hot.to(dtype).view(-1, 1, *resized([1] * rank, axis, size))
        images = lines.expand(-1, 1, *resized([_PROBE_WIDTH] * rank, axis, size)).contiguous()
        response = F.interpolate(images, **dict(settings)).movedim(axis + 2, 1).flatten(2)[..., 0]
        source, row = response.nonzero(as_tuple=True)
        found.append((row, source + start, response[source, row]))
    row, source, weight = (torch.cat(column) for column in zip(*found, strict=True))
    order = row.argsort(stable=True)
    counts = row.bincount()
    offsets = torch.arange(int(counts.max()), device="cpu")
    # A row with fewer taps repeats its last one, with a weight of zero.
    picks = order[(counts.cumsum(0) - counts)[:, None] + offsets.minimum(counts[:, None] - 1)]
    return source[picks], weight[picks] * (offsets < counts[:, None])

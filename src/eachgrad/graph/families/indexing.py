"""Indexing with tensors. Only along the samples are the indices' values read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eachgrad.graph.derive import SHARED, UNKNOWN, Claim, NodeStep, Routed, Verdict, derives, routes
from eachgrad.graph.layout import NOBODY, Grid, Layout, agree, collapsed, stretched, varying
from eachgrad.graph.nodes import Shape

_PUTS = "IndexPut IndexPutImpl UnsafeIndexPut"
_INDEXED_WRITES = "IndexAdd IndexCopy IndexReduce"
_SCATTERS = "Scatter ScatterAdd ScatterReduce"


def host(index: Tensor) -> Grid:
    """An index's values, with length one along the dimensions that it was expanded over."""
    compact = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    values: Grid = compact.cpu().numpy()
    return values


def scattered(grid: Grid, shape: Sequence[int], key: tuple[Any, ...]) -> Claim | Verdict:
    """The owners of ``x``, of ``shape``, where ``x[key]`` has the owners ``grid``."""
    owners = np.full(shape, NOBODY)
    key, grid = _lined_up(key, grid)
    np.maximum.at(owners, key, grid)
    # A row that two samples take is often padding, which only a probe can see is masked later.
    return Claim(owners) if agree(grid, owners[key]) else UNKNOWN


def _lined_up(key: tuple[Any, ...], grid: Grid) -> tuple[tuple[Any, ...], Grid]:
    if any(isinstance(index, slice) for index in key):
        return key, grid
    *indices, grid = np.broadcast_arrays(*key, grid)
    return tuple(indices), grid


def unbroadcast(grid: Grid, shape: Shape) -> Claim | Verdict:
    """The owners of a tensor of ``shape`` that was broadcast to elements with these owners."""
    if not grid.size:
        return Layout.whole(NOBODY)
    grid = grid.reshape((1,) * (len(shape) - grid.ndim) + grid.shape)
    added = grid.ndim - len(shape)
    one = collapsed(grid, [dim for dim in varying(grid) if dim < added or shape[dim - added] == 1])
    return SHARED if one is None else Claim(one.reshape(one.shape[added:]))


@derives("Gather IndexSelect")
def read_along_one_dimension(step: NodeStep) -> Verdict:
    return step.unless(step.dim in step.dims("dim"))


@derives("IndexFill", _INDEXED_WRITES, _SCATTERS)
def write_along_one_dimension(step: NodeStep) -> Verdict:
    if step.slot == 0:
        return step.layout
    return step.unless(step.dim in step.dims("dim"))


@routes("IndexSelect")
def selected(step: NodeStep) -> Routed:
    if not step.shape:
        return UNKNOWN
    (dim,) = step.dims("dim")
    grid, index = step.grid(dim), np.broadcast_to(host(step.saved("index")), step.shape[dim])
    shape = [*grid.shape[:dim], step.input_shape[dim], *grid.shape[dim + 1 :]]
    if grid.size > len(index):
        return scattered(grid, shape, (*[slice(None)] * dim, index, slice(None))[: grid.ndim])
    found = scattered(grid.ravel(), [shape[dim]], (index,))  # Much faster in one dimension.
    return Claim(found.grid.reshape(shape)) if isinstance(found, Claim) else found


@routes(_INDEXED_WRITES)
def written_rows(step: NodeStep) -> Routed:
    if step.slot == 0:
        return step.layout
    if not step.shape or len(step.shape) != len(step.input_shape):
        return UNKNOWN
    (dim,), grid = step.dims("dim"), step.grid()
    if grid.shape[dim] == 1:
        return Claim(grid)
    return Claim(grid.take(host(step.saved("index")).ravel(), dim))


@routes("Gather")
def gathered(step: NodeStep) -> Routed:
    if not step.shape or len(step.shape) != len(step.input_shape):
        return UNKNOWN
    (along,), grid, index = step.dims("dim"), step.grid(), host(step.saved("index"))
    dims = [
        dim
        for dim, size in enumerate(step.input_shape)
        if dim == along or grid.shape[dim] > 1 or index.shape[dim] > 1 or step.shape[dim] < size
    ]
    key: list[Grid] = list(np.indices(stretched(grid, step.shape, dims).shape, sparse=True))
    key[along] = index
    shape = [size if dim in dims else 1 for dim, size in enumerate(step.input_shape)]
    return scattered(grid, shape, tuple(key))


@routes(_SCATTERS)
def scattered_values(step: NodeStep) -> Routed:
    if step.slot == 0:
        return step.layout
    index = step.saved("index")
    if not step.shape or index.shape != step.input_shape or index.dim() != len(step.shape):
        return UNKNOWN
    (dim,), grid = step.dims("dim"), step.grid()
    key: list[Grid] = list(
        np.indices(np.minimum(grid.shape, step.input_shape).tolist(), sparse=True)
    )
    if grid.shape[dim] > 1:
        key[dim] = host(index)
    return Claim(grid[tuple(key)])


@routes("Take")
def taken(step: NodeStep) -> Routed:
    size = int(np.prod(step.input_shape))
    found = scattered(step.grid(), [size], (host(step.saved("index")),))
    return Claim(found.grid.reshape(step.input_shape)) if isinstance(found, Claim) else found


@routes("MaskedSelect")
def masked_values(step: NodeStep) -> Routed:
    mask = step.saved("mask")
    shape = np.broadcast_shapes(mask.shape, step.input_shape)
    grid = np.full(shape, NOBODY)
    grid[np.broadcast_to(host(mask), shape)] = step.grid()
    return unbroadcast(grid, step.input_shape)


@derives("MaskedScatter")
def masked_write(step: NodeStep) -> Verdict:
    return step.broadcast() if step.slot == 0 else UNKNOWN


@routes("MaskedScatter")
def masked_source(step: NodeStep) -> Routed:
    if step.slot == 0:
        return unbroadcast(step.grid(), step.input_shape)
    mask = np.broadcast_to(host(step.saved("mask")), step.shape)
    used = np.broadcast_to(step.grid(), step.shape)[mask]
    grid = np.full(step.input_shape, NOBODY)
    grid.reshape(-1)[: len(used)] = used
    return Claim(grid)


class _Indexing(NamedTuple):
    """``x[indices]`` has ``rank`` dimensions for the indices, from dimension ``first`` on."""

    indices: dict[int, Tensor]  # By the first dimension of ``x`` that each one takes.
    whole: dict[int, int]  # The result's dimension, for each one of ``x`` that has no index.
    first: int
    rank: int

    @classmethod
    def of(cls, saved: Sequence[Tensor | None], dims: int) -> "_Indexing":
        indices, taken, rank, dim = {}, list[int](), 0, 0
        for index in saved:
            width = index.dim() if index is not None and _is_mask(index) else 1
            if index is not None:
                indices[dim], rank = index, max(rank, 1 if _is_mask(index) else index.dim())
                taken += range(dim, dim + width)
            dim += width
        # The indices' dimensions stand where they were if adjacent, and otherwise come first.
        first = taken[0] if taken and taken[-1] - taken[0] < len(taken) else 0
        others = enumerate(dim for dim in range(dims) if dim not in taken)
        return cls(indices, {dim: k + rank * (k >= first) for k, dim in others}, first, rank)

    def places(self) -> dict[int, Grid]:
        """The integer indices along each dimension that has any, all of one shape."""
        found: dict[int, Grid] = {}
        for dim, index in self.indices.items():
            values = np.broadcast_to(host(index), index.shape)
            found.update(enumerate(values.nonzero() if _is_mask(index) else [values], dim))
        return dict(zip(found, np.broadcast_arrays(*found.values()), strict=True))


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


@derives("Index UnsafeIndex")
def advanced_index(step: NodeStep) -> Verdict:
    indexing = _Indexing.of(step.saved("indices"), len(step.input_shape))
    for dim, result_dim in indexing.whole.items():
        if result_dim == step.dim:
            return step.to(dim)
    # `logits[arange(N), labels]` keeps each sample in its own row.
    length = step.shape[step.dim]
    trailing = [1] * (indexing.first + indexing.rank - 1 - step.dim)
    in_order = np.arange(length).reshape(-1, *trailing)
    dims = [
        dim
        for dim, index in indexing.indices.items()
        if step.input_shape[dim] == length and not _is_mask(index)
    ]
    own = next((dim for dim in dims if (host(indexing.indices[dim]) == in_order).all()), None)
    return UNKNOWN if own is None else step.to(own)


@routes("Index UnsafeIndex")
def indexed(step: NodeStep) -> Routed:
    indexing = _Indexing.of(step.saved("indices"), len(step.input_shape))
    grid, places = step.grid(), indexing.places()
    if not places:
        return UNKNOWN

    def told_apart_by(dims: Sequence[int]) -> Claim | Verdict:
        shape, key = list(step.input_shape), list[Any]()
        for dim in range(len(shape)):
            if dim in indexing.whole:
                shape[dim] = grid.shape[indexing.whole[dim]]
                key.append(slice(None))
            else:
                shape[dim] = shape[dim] if dim in dims else 1
                key.append(places[dim] if dim in dims else np.zeros_like(places[dim]))
        return scattered(grid, shape, tuple(key))

    if len(places) > 1 and step.layout.sole is None:  # Spare a grid as large as the input.
        claims = [claim for dim in places if isinstance(claim := told_apart_by([dim]), Claim)]
        if len(claims) == 1:
            return claims[0]
    return told_apart_by(list(places))


@derives(_PUTS)
def advanced_write(step: NodeStep) -> Verdict:
    if step.slot == 0:
        return step.layout
    indexing = _Indexing.of(step.saved("indices"), len(step.shape))
    if step.dim not in indexing.whole:
        return UNKNOWN
    dim = indexing.whole[step.dim] - len(indexing.whole) - indexing.rank + len(step.input_shape)
    return SHARED if dim < 0 or step.input_shape[dim] == 1 else step.to(dim)


@routes(_PUTS)
def written_values(step: NodeStep) -> Routed:
    if step.slot == 0 or step.layout.period == 1:
        return step.layout
    grid, places = step.grid(), _Indexing.of(step.saved("indices"), len(step.shape)).places()
    key = [
        slice(None) if dim not in places else places[dim] * (size > 1)
        for dim, size in enumerate(grid.shape)
    ]
    return unbroadcast(np.asarray(grid[tuple(key)]), step.input_shape)


@derives("Embedding")
def embedding(step: NodeStep) -> Verdict:
    return SHARED if step.dim < len(step.shape) - 1 else step.to(1)

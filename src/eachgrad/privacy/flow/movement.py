"""Rules for operators that move elements. Their marks move with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eachgrad.privacy.flow.marks import (
    Marks,
    along,
    any_mixed,
    expanded,
    fitted,
    joined,
    joined_over,
    public,
)
from eachgrad.privacy.flow.operation import Operation, rule, values_of

ARRANGING = frozenset({"sort", "nonzero", "masked_select", "repeat_interleave", "randperm"})
"""An element keeps its record through these, but where it lands may depend on the others."""
SHUFFLING = frozenset({"flip", "roll", "index", "index_select", "gather"})


def has_moved(before: Marks, after: Marks) -> bool:
    return before.size == after.size > 1 and not np.array_equal(before.ravel(), after.ravel())


def _varies(marks: Marks, dims: Sequence[int]) -> bool:
    return any(marks.shape[dim] > 1 for dim in dims) if marks.ndim else False


@rule("cat stack")
def concatenation(op: Operation) -> Marks:
    output, stacks = op.outputs[0], op.operator.name == "stack"
    dim = op["dim"] % output.ndim
    parts = [part for part in op[0] if part.numel()]
    marks = [np.expand_dims(op.marks(part), dim) if stacks else op.marks(part) for part in parts]
    first = marks[0]
    if first.shape[dim] == 1 and all(np.array_equal(first, other) for other in marks[1:]):
        return first
    shape = [max(lengths) for lengths in zip(*(other.shape for other in marks), strict=True)]
    for place, part in enumerate(parts):
        shape[dim] = 1 if stacks else part.shape[dim]
        marks[place] = np.broadcast_to(marks[place], shape)
    return np.concatenate(marks, dim)


@rule("flip")
def flip(op: Operation) -> Marks:
    marks = op.marks(op[0])
    return np.flip(marks, op["dims"]) if marks.ndim else marks


@rule("roll")
def roll(op: Operation) -> Marks:
    marks = op.marks(op[0])
    if op["dims"]:
        return np.roll(marks, op["shifts"], op["dims"])
    return np.roll(np.broadcast_to(marks, op[0].shape), op["shifts"])


@rule("repeat")
def repeat(op: Operation) -> Marks:
    marks = op.marks(op[0])
    marks = marks.reshape((1,) * (len(op[1]) - marks.ndim) + marks.shape)
    return np.tile(marks, [n if m > 1 else 1 for n, m in zip(op[1], marks.shape, strict=True)])


@rule("constant_pad_nd")
def pad(op: Operation) -> Marks:
    marks, widths = op.marks(op[0]), op["pad"]
    dims = [-1 - place // 2 for place, width in enumerate(widths) if width]
    if marks.size > 1 and not _varies(marks, dims):
        return marks  # A record's padding counts as its own.
    source = torch.from_numpy(expanded(marks, op[0].shape, dims))
    return torch.constant_pad_nd(source, widths).numpy()


@rule("slice_backward select_backward")
def embedding_in_zeros(op: Operation) -> Marks:
    marks, shape = op.marks(op[0]), op["input_sizes"]
    dim = op["dim"] % len(shape)
    if op.operator.name == "select_backward":
        marks, place = np.expand_dims(marks, dim), [op["index"]]
    else:
        place = list(range(shape[dim])[op["start"] : op["end"] : op["step"]])
    if len(place) == shape[dim]:
        return marks
    whole = np.zeros((*marks.shape[:dim], shape[dim], *marks.shape[dim + 1 :]), np.int64)
    whole[(slice(None),) * dim + (place,)] = marks
    return whole


@rule("embedding", reads_values=True)
def embedding(op: Operation) -> Marks:
    table, indices = op.marks(op[0]), op[1]
    rows: Marks = table[values_of(indices)] if len(table) > 1 else table[0]
    return op.marks(indices)[..., None] | rows


@rule("index_select", reads_values=True)
def index_select(op: Operation) -> Marks:
    marks, index, rank = op.marks(op[0]), op["index"], op[0].ndim
    if _varies(marks, [op["dim"]]):
        marks = marks.take(values_of(index).reshape(-1), op["dim"])
    return marks | along(op.marks(index), op["dim"] % max(rank, 1), rank)


def _cropped(marks: Marks, shape: Sequence[int], spared: int | None = None) -> Marks:
    """``gather`` and ``scatter`` read no further than their index's shape."""
    return marks[tuple(slice(None if dim == spared else n) for dim, n in enumerate(shape))]


@rule("gather", reads_values=True)
def gather(op: Operation) -> Marks | None:
    index = op["index"]
    if not (index.ndim and op[0].ndim):
        return None
    dim = op["dim"] % index.ndim
    marks = _cropped(op.marks(op[0]), index.shape, dim)
    if marks.shape[dim] > 1:
        marks = np.take_along_axis(marks, values_of(_unexpanded(index)), dim)
    return marks | op.marks(index)


def _unexpanded(index: Tensor) -> Tensor:
    return index[tuple(slice(None if stride else 1) for stride in index.stride())]


class _IndexTensors:
    """The indices of ``x[indices]``, with each mask turned into the positions that it selects."""

    def __init__(self, op: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.dims: list[int] = []
        self.masks: list[Marks] = []  # Laid out as x is.
        self._positions: list[Any] = []
        parts, dim = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            covered = index.ndim if index is not None and is_mask else 1
            if index is not None:
                marks = op.marks(index)
                self.dims += range(dim, dim + covered)
                if is_mask:
                    self.masks.append(marks.reshape(marks.shape + (1,) * (x.ndim - dim - covered)))
                    self._positions += (where := values_of(index).nonzero())
                    marks = np.broadcast_to(marks, index.shape)[where]
                else:
                    self._positions.append(index)
                parts.append(marks)
            dim += covered
        self.shape = np.broadcast_shapes(*(tuple(part.shape) for part in self._positions))
        # The selected elements stand where the indexed dimensions stood, or first.
        adjacent = self.dims[-1] - self.dims[0] < len(self.dims)
        before = self.dims[0] if adjacent else 0
        own = fitted(joined(parts), self.shape)
        self.marks = own.reshape(
            (1,) * before + own.shape + (1,) * (x.ndim - len(self.dims) - before)
        )
        self.places = range(before, before + len(self.shape))

    def into(self, marks: Marks) -> tuple[Any, ...]:
        """The same indices for an array of marks, whose constant dimensions need no values."""
        key: list[Any] = [slice(None)] * marks.ndim
        for dim, position in zip(self.dims, self._positions, strict=True):
            if marks.shape[dim] == 1:
                key[dim] = public(len(self.shape))
            else:
                key[dim] = values_of(position) if isinstance(position, Tensor) else position
        return tuple(key)


@rule("index _unsafe_index", reads_values=True)
def index(op: Operation) -> Marks:
    return _selected(op, op["indices"])


def _selected(op: Operation, given: Sequence[Tensor | None]) -> Marks:
    marks, indices = op.marks(op[0]), _IndexTensors(op, op[0], given)
    found: Marks = marks[indices.into(marks)] | indices.marks
    return joined([found, *(joined_over(m).reshape(()) for m in indices.masks if any_mixed(m))])


@rule("masked_select", reads_values=True)
def masked_select(op: Operation) -> Marks:
    shape = torch.broadcast_shapes(op[0].shape, op["mask"].shape)
    marks = np.broadcast_to(op.marks(op[0]) | op.marks(op["mask"]), shape)
    return np.asarray(marks[values_of(op["mask"].expand(shape))])


@rule("masked_scatter", reads_values=True)
def masked_scatter(op: Operation) -> Marks:
    shape = op.outputs[0].shape
    mask, source = values_of(op["mask"].expand(shape)), op["source"]
    marks = np.where(mask, 0, op.marks(op[0]))
    marks[mask] = np.broadcast_to(op.marks(source), source.shape).reshape(-1)[: mask.sum()]
    return marks | op.marks(op["mask"])


@rule("index_put _index_put_impl _unsafe_index_put", reads_values=True)
def index_put(op: Operation) -> Marks:
    return _put(op, op["indices"], op.marks(op["values"]), overwrites=not op["accumulate"])


@rule("index_add index_reduce index_copy index_fill", reads_values=True)
def put_along_dimension(op: Operation) -> Marks | None:
    if not op[0].ndim:
        return None
    dim, values = op["dim"] % op[0].ndim, op.marks(op[3])
    values = values.squeeze(dim) if values.ndim and not op["index"].ndim else values
    overwrites = op.operator.name in ("index_copy", "index_fill")
    return _put(op, [*[None] * dim, op["index"]], values, overwrites)


def _put(op: Operation, given: Sequence[Tensor | None], values: Marks, overwrites: bool) -> Marks:
    x, indices = op[0], _IndexTensors(op, op[0], given)
    values = values | indices.marks
    values = values.reshape(values.shape[values.ndim - indices.marks.ndim :])
    if any_mixed(indices.marks):  # It could have pointed anywhere.
        return joined([op.marks(x), joined_over(values).reshape(())])
    free = [dim for dim in range(x.ndim) if dim not in indices.dims]
    lengths: list[int] = [
        values.shape[place] for place in range(values.ndim) if place not in indices.places
    ]
    varying = [dim for dim, length in zip(free, lengths, strict=True) if length > 1]
    marks = expanded(op.marks(x), x.shape, [*indices.dims, *varying])
    key = indices.into(marks)
    if overwrites:
        marks[key] = 0
    if marks[key].shape != np.broadcast_shapes(marks[key].shape, values.shape):
        values = joined_over(values, indices.places)  # All go to a dimension of length 1.
    np.bitwise_or.at(marks, key, values)
    return joined([marks, *indices.masks])


@rule("scatter scatter_add scatter_reduce", reads_values=True)
def scatter(op: Operation) -> Marks | None:
    x, index = op[0], op["index"]
    if not (index.ndim and x.ndim and index.numel()):
        return None
    dim = op["dim"] % x.ndim
    source = op.marks(op[3])
    values = op.marks(index) | (_cropped(source, index.shape) if source.ndim else source)
    others = [place for place in range(x.ndim) if place != dim]
    reaches_all = all(index.shape[place] == x.shape[place] for place in others)
    if any_mixed(op.marks(index)) and not reaches_all:
        return op.marks(x) | joined_over(values)
    within_records = values.shape[dim] == 1 and values.size > 1 and op.marks(x).shape[dim] == 1
    if reaches_all and (within_records or any_mixed(op.marks(index))):
        return op.marks(x) | joined_over(values, [dim])
    positions = values_of(_unexpanded(index))
    lengths = np.broadcast_shapes(positions.shape, values.shape)
    varying = [d for d in others if lengths[d] > 1 or index.shape[d] < x.shape[d]]
    marks = expanded(op.marks(x), x.shape, [dim, *varying])
    spans = [np.arange(min(n, m)) for n, m in zip(index.shape, marks.shape, strict=True)]
    key = [along(span, place, x.ndim) for place, span in enumerate(spans)]
    key[dim] = np.broadcast_to(positions, lengths)
    if op.operator.name == "scatter" and op["reduce"] is None:
        marks[tuple(key)] = 0
    np.bitwise_or.at(marks, tuple(key), values)
    return marks


@rule("bincount", reads_values=True)
def counts(op: Operation) -> Marks:
    each, marks = op.marks(op[0]) | op.marks(op["weights"]), np.zeros(len(op.outputs[0]), np.int64)
    np.bitwise_or.at(marks, values_of(op[0]), each)
    return joined_over(each) if any_mixed(each) else marks


@rule("_segment_reduce_backward", reads_values=True)
def spreading_over_segments(op: Operation) -> Marks | None:
    ends = op["offsets"] if op["lengths"] is None else op["lengths"]
    if ends.ndim > 1 or op["axis"]:
        return None
    lengths = values_of(ends.diff() if op["lengths"] is None else ends)
    segments = expanded(op.marks(op["grad"]) | op.marks(op["output"]), op["grad"].shape, [0])
    return op.marks(op["data"]) | fitted(segments.repeat(lengths, 0), op["data"].shape)


@rule("sort", reads_values=True)
def sort(op: Operation) -> Marks:
    marks = op.marks(op[0])
    if not _varies(marks, [op["dim"]]):
        return marks
    return np.take_along_axis(marks, values_of(op.outputs[1]), op["dim"])


@rule("nonzero", reads_values=True)
def nonzero(op: Operation) -> Marks:
    marks = op.marks(op[0])
    if marks.size == 1 or any_mixed(marks):
        return joined_over(marks).reshape(1, 1)
    places = tuple(values_of(op.outputs[0]).T)
    return np.asarray(np.broadcast_to(marks, op[0].shape)[places])[:, None]


@rule("repeat_interleave", reads_values=True)
def repeated_positions(op: Operation) -> Marks:
    marks = op.marks(op[0])
    return marks if marks.size == 1 else marks[values_of(op.outputs[0])]


@rule("_pack_padded_sequence", reads_values=True)
def packing(op: Operation) -> list[Marks]:
    marks = expanded(op.marks(op[0]), op[0].shape, [0, 1])
    packed, _ = op.operator.func(torch.from_numpy(marks), *op.args[1:])
    return [packed.numpy(), public(1)]

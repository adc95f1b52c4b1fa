"""Views, slices and joins."""

from itertools import accumulate

import numpy as np
import torch

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Claim, NodeStep, Routed, Verdict, derives, routes
from eachgrad.graph.layout import NOBODY, Layout, collapsed

_SPLITS = "Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes"


@derives("View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze")
def reshape(step: NodeStep) -> Verdict:
    return step.layout


@derives("T")
def matrix_transpose(step: NodeStep) -> Verdict:
    return step.to(len(step.shape) - 1 - step.dim)


@derives("Transpose")
def transpose(step: NodeStep) -> Verdict:
    (first,), (second,) = step.dims("dim0"), step.dims("dim1")
    return step.to({first: second, second: first}.get(step.dim, step.dim))


@derives("Permute")
def permute(step: NodeStep) -> Verdict:
    return step.to(step.setting("dims")[step.dim] % len(step.shape))


@derives("Select Unbind")
def drop_dimension(step: NodeStep) -> Verdict:
    (dropped,) = step.dims("dim")
    return step.to(step.dim + (step.dim >= dropped))


@routes("Select Unbind")
def dropped_index(step: NodeStep) -> Routed:
    (dim,) = step.dims("dim")
    is_select = nodes.operation(step.node) == "Select"
    index = step.setting("index") % step.input_shape[dim] if is_select else step.output
    return Claim(np.expand_dims(step.grid(), dim), dim, slice(index, index + 1))


@derives("Stack SelectBackward")
def add_dimension(step: NodeStep) -> Verdict:
    (added,) = step.dims("dim", len(step.shape))
    return UNKNOWN if added == step.dim else step.to(step.dim - (step.dim > added))


@routes("Stack")
def stacked_piece(step: NodeStep) -> Routed:
    (dim,) = step.dims("dim", len(step.shape))
    grid = step.once(NodeStep.grid)
    piece = np.asarray(grid.take(step.slot if grid.shape[dim] > 1 else 0, dim))
    return Layout.whole(piece.item()) if piece.size == 1 else Claim(piece)


@derives("Slice Cat", _SPLITS)
def along_another_dimension(step: NodeStep) -> Verdict:
    if step.shape == step.input_shape:  # As in `x[:, 0]`, which slices the samples first.
        return step.layout
    return step.unless(step.dim in step.dims("dim"))


@routes("Slice")
def sliced(step: NodeStep) -> Routed:
    (dim,) = step.dims("dim")
    return Claim(step.grid(), dim, slice(*map(step.setting, ("start", "end", "step"))))


def _split_starts(step: NodeStep) -> list[int]:
    (dim,) = step.dims("dim")
    return [0, *accumulate(piece.shape[dim] for piece in nodes.outputs(step.node))]


@routes(_SPLITS)
def split_piece(step: NodeStep) -> Routed:
    (dim,), start = step.dims("dim"), step.once(_split_starts)[step.output]
    return Claim(step.grid(), dim, slice(start, start + step.shape[dim]))


def _cat_starts(step: NodeStep) -> list[int | None]:
    """The graph keeps no size for a piece that needs no gradient, so let the node cut a dummy."""
    (dim,) = step.dims("dim")
    strides = [int(other == dim) for other in range(len(step.shape))]
    line = torch.empty(step.shape[dim], dtype=nodes.metadata((step.node, 0)).dtype, device="cpu")
    pieces = step.node(line.as_strided(step.shape, strides))
    pieces = pieces if isinstance(pieces, tuple) else [pieces]
    return [None if p is None or p.dtype != line.dtype else p.storage_offset() for p in pieces]


@routes("Cat")
def joined_piece(step: NodeStep) -> Routed:
    (dim,), grid = step.dims("dim"), step.once(NodeStep.grid)
    if grid.shape[dim] == 1:
        return Claim(grid)
    if (start := step.once(_cat_starts)[step.slot]) is None:
        return UNKNOWN
    return Claim(grid[(*[slice(None)] * dim, slice(start, start + step.input_shape[dim]))])


@derives("Repeat")
def repeat(step: NodeStep) -> Verdict:
    dim = step.dim - len(step.shape) + len(step.input_shape)
    if dim < 0 or step.axis[1] % step.input_shape[dim] == 0:
        return SHARED
    cycle = step.axis[1] * step.layout.period
    return step.placed(dim) if step.input_shape[dim] % cycle == 0 else UNKNOWN


@routes("Repeat")
def tiles(step: NodeStep) -> Routed:
    grid = step.grid()
    tile = (1,) * (grid.ndim - len(step.input_shape)) + step.input_shape
    sizes = [
        (size // n, n) if size > 1 else (1, 1) for size, n in zip(grid.shape, tile, strict=True)
    ]
    one = collapsed(grid.reshape(np.ravel(sizes).astype(int)), range(0, 2 * grid.ndim, 2))
    own = [size for _, size in sizes[grid.ndim - len(step.input_shape) :]]
    return UNKNOWN if one is None else Claim(one.reshape(own))


@derives("Flip Roll")
def reorder(step: NodeStep) -> Verdict:
    return step.unless(step.dim in step.dims("dims"))


@routes("Flip")
def flipped(step: NodeStep) -> Routed:
    dims = step.setting("dims") if step.shape else ()
    return Claim(np.asarray(np.flip(step.grid(), dims)))


@routes("Roll")
def rolled(step: NodeStep) -> Routed:
    back, dims = [-shift for shift in step.setting("shifts")], step.setting("dims")
    if dims and step.shape:
        return Claim(np.roll(step.grid(), back, dims))
    return Claim(np.roll(step.grid(*range(len(step.shape))), back))  # It rolls the flat tensor.


@derives("Unfold")
def sliding_windows(step: NodeStep) -> Verdict:
    return step.unless(step.dim in step.dims("dimension"))


@derives("Diagonal")
def diagonal(step: NodeStep) -> Verdict:
    taken = step.dims("dim1") | step.dims("dim2")
    others = [dim for dim in range(len(step.input_shape)) if dim not in taken]
    return step.to(others[step.dim]) if step.dim < len(others) else UNKNOWN


@derives("ViewAsReal ViewAsComplex")
def complex_view(step: NodeStep) -> Verdict:
    return step.to(step.dim)


@derives("ConstantPadNd")
def pad(step: NodeStep) -> Verdict:
    from_the_end = len(step.shape) - 1 - step.dim
    return step.unless(any(step.setting("pad")[2 * from_the_end : 2 * from_the_end + 2]))


@routes("ConstantPadNd")
def padded(step: NodeStep) -> Routed:
    grid = step.grid()
    for dim, before in zip(reversed(range(grid.ndim)), step.setting("pad")[::2], strict=False):
        places = np.arange(step.input_shape[dim]) + before
        kept = (places >= 0) & (places < step.shape[dim])
        if grid.shape[dim] > 1 or not kept.all():
            kept = kept.reshape(-1, *[1] * (grid.ndim - 1 - dim))
            grid = np.where(kept, grid.take(places, dim, mode="clip"), NOBODY)
    return Claim(grid)

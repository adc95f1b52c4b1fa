"""Operations on runs of rows: bags, segments, packed sequences and sparse neighbourhoods."""

import numpy as np
import torch

from eachgrad.graph.derive import SHARED, UNKNOWN, Claim, NodeStep, Routed, Verdict, derives, routes
from eachgrad.graph.families.indexing import host, scattered
from eachgrad.graph.families.layers import first_factor, follows_sparse_matrix
from eachgrad.graph.layout import NOBODY, Grid, collapsed


def _spread(grid: Grid, dim: int, bounds: Grid, length: int) -> Grid:
    """Give rows ``bounds[k]`` to ``bounds[k + 1]``, of ``length``, the owner of index ``k``."""
    gaps = [(int(other == dim),) * 2 for other in range(grid.ndim)]
    sizes = np.diff(bounds, prepend=0, append=length)
    return np.pad(grid, gaps, constant_values=NOBODY).repeat(sizes, dim)


def _values(index: torch.Tensor) -> Grid:
    return np.broadcast_to(host(index), index.shape)


def bag_sizes(offsets: torch.Tensor, bags: int, look_ups: int) -> Grid:
    """The offsets may or may not include the last bag's end."""
    return np.diff(_values(offsets), append=look_ups)[:bags]


@derives("EmbeddingBag")
def embedding_bag(step: NodeStep) -> Verdict:
    return SHARED if step.slot == 0 and step.dim == 0 else UNKNOWN


@routes("EmbeddingBag")
def bag_weights(step: NodeStep) -> Routed:
    bags = collapsed(step.grid(0), [1])
    if step.slot == 0 or bags is None:
        return UNKNOWN
    (length,) = step.input_shape
    bounds = np.append(0, bag_sizes(step.saved("offsets"), len(bags), length).cumsum())
    return Claim(_spread(bags[:, 0], 0, bounds, length))


@derives("SegmentReduce")
def segment_reduce(step: NodeStep) -> Verdict:
    return step.unless(step.dim in step.dims("axis"))


@routes("SegmentReduce")
def segments(step: NodeStep) -> Routed:
    lengths, offsets = step.saved("lengths"), step.saved("offsets")
    if step.dims("axis") != {0}:
        return UNKNOWN
    bounds = np.append(0, _values(lengths).cumsum()) if offsets is None else _values(offsets)
    return Claim(_spread(step.grid(0), 0, bounds, step.input_shape[0]))


@routes("PackPaddedSequence")
def packed(step: NodeStep) -> Routed:
    """The rows are each time step's sequences, one step after another."""
    rows, sizes = collapsed(step.grid(0), range(1, len(step.shape))), _values(step.saved("result1"))
    if rows is None:
        return UNKNOWN
    dim = 0 if step.setting("batch_first") else 1
    sequences = np.arange(len(rows)) - (sizes.cumsum() - sizes).repeat(sizes)
    found = scattered(rows.ravel(), [step.input_shape[dim]], (sequences,))
    shape = [-1 if other == dim else 1 for other in range(len(step.input_shape))]
    return Claim(found.grid.reshape(shape)) if isinstance(found, Claim) else found


def entries(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A sparse matrix's rows, columns and values."""
    listed = matrix.to_sparse_coo().coalesce()
    return listed.indices()[0], listed.indices()[1], listed.values()


@routes("Mm Addmm SparseAddmm", when=follows_sparse_matrix)
def neighbours(step: NodeStep) -> Routed:
    """Each row of a sparse matrix's product takes only the rows that its entries name."""
    rows, columns, _ = entries(step.saved(first_factor(step.node)))
    if (owners := collapsed(step.grid(0), [1])) is None:
        return UNKNOWN
    found = scattered(owners[_values(rows), 0], step.input_shape[:1], (_values(columns),))
    return Claim(found.grid[:, None]) if isinstance(found, Claim) else SHARED

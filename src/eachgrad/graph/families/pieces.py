"""Ownership piece by piece, where a model reorders, cuts or packs its samples.

A derivation gives a whole input one layout. A slice of the batch knows only its own rows, and
``pad_packed_sequence`` takes one slice for each length. Their pieces are put together here, which
costs a step in Python for each index, and so is tried only in place of a probe.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from eachgrad.graph import nodes
from eachgrad.graph.derive import Step, Verdict
from eachgrad.graph.families.strided import _windows
from eachgrad.graph.layout import NOBODY, Layout
from eachgrad.graph.nodes import Shape


class Piece(NamedTuple):
    """Index ``indices[i]`` of an input's dimension ``dim`` gets a gradient from ``owners[i]``."""

    dim: int
    indices: Sequence[int]
    owners: Sequence[int]


Tracer: TypeAlias = Callable[[Step], Piece | None]
TRACERS: dict[str, Tracer] = {}


def traces(operation: str) -> Callable[[Tracer], Tracer]:
    return lambda tracer: TRACERS.setdefault(operation, tracer)


def owners_along(layout: Layout, shape: Shape, dim: int) -> list[int] | None:
    """The owner of each index of ``dim``, or None if another dimension decides."""
    axis = layout.axis(shape) if layout.period > 1 else (dim, 1)
    if axis is None or axis[0] != dim:
        return None
    cycle = [owner for owner in layout.owners or range(layout.period) for _ in range(axis[1])]
    return cycle * (shape[dim] // len(cycle))


def sole_owners(length: int, claims: Iterable[tuple[int, int]]) -> list[int] | None:
    """The owner of each index, from (index, owner) pairs. None if two samples claim one."""
    owners = [NOBODY] * length
    for index, owner in claims:
        if owners[index] == NOBODY:
            owners[index] = owner
        elif owner not in (NOBODY, owners[index]):
            return None
    return owners


def assembled(uses: Sequence[tuple[Step, Verdict]], count: int) -> Layout | None:
    """The layout of a tensor, from each of its uses. None leaves it to the probe."""
    pieces = [_traced(step) for step, _ in uses]
    if (first := next(filter(None, pieces), None)) is None:
        return None
    shape, dim = uses[0][0].input_shape, first.dim
    claims: list[tuple[int, int]] = []
    for (_, verdict), piece in zip(uses, pieces, strict=True):
        if piece is not None and piece.dim == dim:
            claims += zip(piece.indices, piece.owners, strict=True)
        elif isinstance(verdict, Layout) and (whole := owners_along(verdict, shape, dim)):
            claims += enumerate(whole)
        else:
            return None
    owners = sole_owners(shape[dim], claims)
    return None if owners is None else _simplest(shape, dim, owners, count)


def _traced(step: Step) -> Piece | None:
    tracer = TRACERS.get(nodes.operation(step.node))
    try:
        return None if tracer is None or not step.shape else tracer(step)
    except AttributeError:
        return None  # This torch release saves something else in this node.


def _simplest(shape: Shape, dim: int, owners: list[int], count: int) -> Layout:
    run = next((index for index, owner in enumerate(owners) if owner), 0)
    if run and len(owners) % (run * count) == 0:
        regular = Layout.along(shape, dim, count, run)
        if owners == owners_along(regular, shape, dim):
            return regular
    return Layout(prod(shape[dim + 1 :]), len(owners), tuple(owners))


@traces("Slice")
def slice_(step: Step) -> Piece | None:
    (dim,) = step.dims("dim")
    taken = slice(*map(step.setting, ("start", "end", "step")))
    owners = owners_along(step.layout, step.shape, dim)
    return None if owners is None else Piece(dim, range(step.input_shape[dim])[taken], owners)


@traces("Cat")
def cat(step: Step) -> Piece | None:
    (dim,) = step.dims("dim")
    earlier = step.node.next_functions[: step.slot]
    owners = owners_along(step.layout, step.shape, dim)
    if owners is None or any(child is None for child, _ in earlier):
        return None  # The graph keeps no size for a piece that needs no gradient.
    shapes = [nodes.metadata(edge).shape for edge in earlier]
    start, length = sum(shape[dim] for shape in shapes if 0 not in shape), step.input_shape[dim]
    return Piece(dim, range(length), owners[start : start + length])


@traces("IndexSelect")
def reordering(step: Step) -> Piece | None:
    """Reading the index waits for the device, so a look-up in a table is left to the probe."""
    (dim,) = step.dims("dim")
    owners = owners_along(step.layout, step.shape, dim) if step.shape == step.input_shape else None
    if owners is None:
        return None
    return Piece(dim, nodes.Saved().read(step.node, "index").view(-1).tolist(), owners)


@traces("CopySlices")
def assignment(step: Step) -> Piece | None:
    """``base[a:b, c:d] = input``, for a contiguous base."""
    axis = step.layout.axis(step.shape)
    if step.slot == 0 or axis is None or len(windows := _windows(step)) < 2:
        return None
    (base, view), dim = windows[:2], axis[0]
    strides = tuple(prod(step.shape[place + 1 :]) for place in range(len(step.shape)))
    if not (base.shape == step.shape and base.strides == view.strides == strides):
        return None
    starts = [
        view.offset // stride % size for stride, size in zip(strides, step.shape, strict=True)
    ]
    ends = [start + size for start, size in zip(starts, view.shape, strict=True)]
    wraps = any(end > size for end, size in zip(ends, step.shape, strict=True))
    owners = owners_along(step.layout, step.shape, dim)
    if wraps or owners is None or view.shape != step.input_shape:
        return None
    return Piece(dim, range(view.shape[dim]), owners[starts[dim] : ends[dim]])

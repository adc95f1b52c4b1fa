"""Which sample owns each element of a tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.graph.nodes import Shape
from eachgrad.kernels.indices import sent

NOBODY = -1  # The owner of an element whose gradient is zero.

Grid: TypeAlias = NDArray[np.int64]
"""Each element's owner, on the host. It has length one along the dimensions that do not matter."""


class Owners:
    """The sample of each slice of an irregular layout."""

    def __init__(self, samples: Grid) -> None:
        self.samples = samples
        last = int(samples[0] if len(samples) == 1 else samples.max())
        self.sole = last if len(samples) == 1 or agree(samples, last) else None
        """The only sample that owns anything, ``NOBODY`` if none does, or None if several do."""
        self._tensors: dict[torch.device, Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Owners) and self.samples.tobytes() == other.samples.tobytes()

    def __hash__(self) -> int:
        return len(self.samples)

    def on(self, device: torch.device) -> Tensor:
        if device not in self._tensors:
            self._tensors[device] = sent(self.samples, device)
        return self._tensors[device]


@dataclass(frozen=True)
class Layout:
    """Element ``i``, counted in row-major order, lies in slice ``(i // block) % period``.

    That holds through any reshape. In a regular layout slice ``n`` is sample ``n``'s: a batch-first
    tensor has ``block = numel // N``, and a ``[T, N, D]`` one has ``block = D``. Otherwise
    ``owners`` names each slice's sample.
    """

    block: int
    period: int
    owners: Owners | None = None

    @classmethod
    def along(cls, shape: Shape, dim: int, count: int, run: int = 1) -> "Layout":
        """The regular layout in which samples take turns along ``dim``, ``run`` indices each."""
        return cls(run * prod(shape[dim + 1 :]), count)

    @classmethod
    def whole(cls, sample: int) -> "Layout":
        return cls(1, 1, Owners(np.array([sample])))

    @classmethod
    def of(cls, grid: Grid, shape: Shape, count: int) -> "Layout":
        """The simplest layout for ``count`` samples' ``grid``: a regular one if any is."""
        dims = varying(grid)
        for dim in dims if len(dims) > 1 else ():
            if (grid == (first := grid.take([0], dim))).all():
                grid = first
        if not (dims := varying(grid)):
            return cls.whole(grid.item())
        owners = stretched(grid, shape, range(dims[0], dims[-1] + 1)).ravel()
        (changes,) = (owners[1:] != owners[:-1]).nonzero()
        if not len(changes):
            return cls.whole(owners[0])
        run = 1 if changes[0] == 0 else int(np.gcd.reduce(changes + 1, initial=len(owners)))
        block, owners = run * prod(shape[dims[-1] + 1 :]), owners[::run]
        if len(owners) % count == 0 and (owners.reshape(-1, count) == np.arange(count)).all():
            return cls(block, count)
        return cls(block, len(owners), Owners(owners))

    @property
    def sole(self) -> int | None:
        return None if self.owners is None else self.owners.sole

    def axis(self, shape: Shape) -> tuple[int, int] | None:
        """The one dimension that decides the owner, and how many indices in a row share one."""
        if self.period == 1:
            return None
        stride = 1
        for dim in reversed(range(len(shape))):
            if self.block % stride == 0 and stride * shape[dim] % (self.block * self.period) == 0:
                return dim, self.block // stride
            stride *= shape[dim]
        return None

    def moved(self, shape: Shape, dim: int, run: int) -> "Layout":
        """The same owners along ``dim`` of another shape."""
        return Layout(run * prod(shape[dim + 1 :]), self.period, self.owners)

    def extent(self, shape: Shape) -> tuple[list[int], int]:
        """The grid's shape, and how many of its elements in a row lie in one slice."""
        sizes, stride, run = [1] * len(shape), 1, self.block
        if self.period == 1:
            return sizes, 1
        for dim in reversed(range(len(shape))):
            if stride % (self.block * self.period) == 0:
                break
            stride *= shape[dim]
            if self.block % stride == 0:
                run = self.block // stride
            else:
                sizes[dim] = shape[dim]
        return sizes, run

    def grid(self, shape: Shape) -> Grid:
        sizes, run = self.extent(shape)
        owners = np.arange(self.period) if self.owners is None else self.owners.samples
        owners = owners if run == 1 else owners.repeat(run)
        turns = prod(sizes) // len(owners)
        return (owners if turns == 1 else np.tile(owners, turns)).reshape(sizes)

    def only(self, tensor: Tensor, sample: int) -> Tensor:
        """``tensor`` with zeros in place of the other samples' elements."""
        if tensor.layout is not torch.strided:
            return self.only(tensor.to_dense(), sample).sparse_mask(tensor)
        device, owners = tensor.device, self.owners
        slices = torch.arange(self.period, device=device) if owners is None else owners.on(device)
        sliced = tensor.reshape(-1, self.period, self.block)
        return torch.where(slices[:, None] == sample, sliced, 0).reshape(tensor.shape)

    def has(self, sample: int) -> bool:
        return self.owners is None or sample in self.owners.samples


def varying(grid: Grid) -> list[int]:
    return [dim for dim, size in enumerate(grid.shape) if size > 1]


def stretched(grid: Grid, shape: Shape, dims: Iterable[int]) -> Grid:
    """``grid`` with its full length along ``dims``."""
    sizes = list(grid.shape)
    for dim in dims:
        sizes[dim] = shape[dim]
    return grid if tuple(sizes) == grid.shape else np.broadcast_to(grid, sizes)


def agree(grid: Grid, wider: Grid | int) -> bool:
    """Whether ``wider`` gives each owned element of ``grid`` the same owner."""
    return bool(((grid == wider) | (grid == NOBODY)).all())


def collapsed(grid: Grid, dims: Iterable[int]) -> Grid | None:
    """One owner for all of ``dims``, or None if two samples meet there."""
    wider: Grid = grid.max(tuple(dims), keepdims=True)
    return wider if agree(grid, wider) else None


def by_dimension(grid: Grid) -> dict[int, Grid]:
    """For each dimension that tells the samples apart on its own, the owner of each index."""
    dims = varying(grid)
    found = {dim: collapsed(grid, set(dims) - {dim}) for dim in dims}
    return {dim: line for dim, line in found.items() if line is not None}


def batch_dimension(lines: Mapping[int, Grid], count: int) -> Grid | None:
    """The one of ``by_dimension``'s answers that is the batch's, unless that is in doubt.

    The tokens that a mask leaves out then count as their record's, with a gradient of zero. Along
    another dimension, which may tell samples apart by chance, they could hold a stranger's NaN.
    """
    found = list(lines.values())
    if len(found) > 1:
        found = [line for line in found if line.size == count]
        found = [line for line in found if agree(line.ravel(), np.arange(count))]
    return found[0] if len(found) == 1 else None

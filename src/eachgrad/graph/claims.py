"""Putting together what the uses of one tensor say about its owners."""

import numpy as np

from eachgrad.graph.derive import Claim, Mixed, Routed
from eachgrad.graph.layout import NOBODY, Grid, Layout, agree, batch_dimension, by_dimension
from eachgrad.graph.nodes import Node, Shape


class Claims:
    """Each is merged on arrival, so that N slices of a batch take the time and memory of one."""

    def __init__(self, shape: Shape, count: int) -> None:
        self.uses: list[Node] = []
        self.mixed: dict[Mixed, list[Node]] = {}  # The uses that name no owners.
        self._shape, self._count = shape, count
        self._first: Layout | None = None
        self._grid: Grid | None = None  # For all the others.
        self._conflict = False

    def add(self, node: Node, verdict: Routed) -> None:
        self.uses.append(node)
        if isinstance(verdict, Mixed):
            self.mixed.setdefault(verdict, []).append(node)
        elif isinstance(verdict, Claim):
            self._merge(verdict)
        elif self._first is None or verdict is self._first:
            self._first = verdict
        elif verdict.owners is None and self._first.owners is None:
            self._conflict |= verdict != self._first
        elif verdict != self._first:
            self._merge(Claim(verdict.grid(self._shape)))

    def layout(self) -> Layout | None:
        """None unless every element has one owner at most."""
        layout, shape = self._first, self._shape
        if self._grid is not None and layout is not None:
            self._merge(Claim(layout.grid(shape)))
        if self.mixed or self._conflict:
            return None
        if self._grid is not None:
            layout = Layout.of(self._grid, shape, self._count)
        if layout and layout.owners and layout.sole is None and layout.axis(shape) is None:
            line = batch_dimension(by_dimension(layout.grid(shape)), self._count)
            return layout if line is None else Layout.of(line, shape, self._count)
        return layout

    def _merge(self, claim: Claim) -> None:
        if self._conflict:
            return
        if self._grid is None and claim.dim is None:
            self._grid = claim.grid.copy()
            return
        grid = np.full([1] * len(self._shape), NOBODY) if self._grid is None else self._grid
        sizes = list(map(max, grid.shape, claim.grid.shape))
        if claim.dim is not None:
            sizes[claim.dim] = self._shape[claim.dim]
        if tuple(sizes) != grid.shape:
            grid = grid + np.zeros(sizes, grid.dtype)
        self._grid = grid
        part = grid if claim.dim is None else grid[(*[slice(None)] * claim.dim, claim.span)]
        if part.max() == NOBODY:
            part[...] = claim.grid
            return
        merged = np.maximum(part, claim.grid)
        self._conflict = not (agree(part, merged) and agree(claim.grid, merged))
        part[...] = merged

"""Carrying ownership from an operation's output down to its inputs.

A *derivation* says where the samples' dimension goes, from shapes and settings alone. Where an
operation works along that dimension, a *route* follows each index, on the host.
"""

import enum
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from eachgrad.graph import nodes
from eachgrad.graph.layout import NOBODY, Grid, Layout, by_dimension, stretched
from eachgrad.graph.nodes import Node, Shape

Result = TypeVar("Result")


class Mixed(enum.Enum):
    SHARED = "every sample uses the same elements"
    INTERACTS = "the operation makes each sample depend on the others"
    UNKNOWN = "only a probe can tell"


class Claim(NamedTuple):
    """The owners of an input, or of the indices ``span`` along ``dim``; the rest is nobody's."""

    grid: Grid
    dim: int | None = None
    span: slice = slice(None)


SHARED, INTERACTS, UNKNOWN = Mixed.SHARED, Mixed.INTERACTS, Mixed.UNKNOWN
Verdict: TypeAlias = Layout | Mixed
Routed: TypeAlias = Verdict | Claim


@dataclass(slots=True)
class NodeStep:
    """One output of a node, whose layout is known, and one input, whose layout is wanted."""

    node: Node
    output: int
    layout: Layout
    shape: Shape
    slot: int
    input_shape: Shape
    count: int
    reader: nodes.Saved
    memo: dict[Any, Any] = field(default_factory=dict)  # Shared by the steps of one node.
    _axis: tuple[int, int] | None = field(default=None, init=False)

    @property
    def axis(self) -> tuple[int, int]:
        self._axis = self._axis or self.layout.axis(self.shape)
        if self._axis is None:
            raise _NoAxisError
        return self._axis

    @property
    def dim(self) -> int:
        """The output's dimension along which the samples lie."""
        return self.axis[0]

    def setting(self, attribute: str) -> Any:
        return nodes.setting(self.node, attribute)

    def saved(self, attribute: str) -> Any:
        if attribute not in self.memo:
            self.memo[attribute] = self.reader.read(self.node, attribute)
        return self.memo[attribute]

    def once(self, compute: Callable[["NodeStep"], Result]) -> Result:
        """``compute(self)``, worked out once for all the steps of this node."""
        if compute not in self.memo:
            self.memo[compute] = compute(self)
        result: Result = self.memo[compute]
        return result

    def grid(self, *dims: int) -> Grid:
        """The output's owners, with their full length along ``dims``."""
        grid = self.layout.grid(self.shape)
        return stretched(grid, self.shape, dims) if dims else grid

    def dims(self, attribute: str, rank: int | None = None) -> set[int]:
        """Saved dimensions, counted from the input's front. None or none at all means every one."""
        rank = max(len(self.input_shape) if rank is None else rank, 1)
        saved = self.setting(attribute)
        if isinstance(saved, int):
            return {saved % rank}
        return {dim % rank for dim in saved or range(rank)}

    def to(self, dim: int) -> Verdict:
        """The output's sample dimension is ``dim`` of the input, index for index."""
        if not 0 <= dim < len(self.input_shape) or self.input_shape[dim] != self.shape[self.dim]:
            return UNKNOWN
        return self.placed(dim)

    def placed(self, dim: int, run: int | None = None) -> Layout:
        return self.layout.moved(self.input_shape, dim, self.axis[1] if run is None else run)

    def broadcast(self) -> Verdict:
        """The input lines up with the output's last dimensions."""
        if self.input_shape == self.shape:
            return self.layout
        dim = self.dim - len(self.shape) + len(self.input_shape)
        return SHARED if dim < 0 or self.input_shape[dim] == 1 else self.to(dim)

    def unless(self, acts_on_samples: bool) -> Verdict:
        """The sample dimension stays where it is, unless the operation works along it."""
        return UNKNOWN if acts_on_samples else self.to(self.dim)


class _NoAxisError(Exception):
    """No single dimension decides the owner, as in ``[6]`` reshaped to ``[2, 3]``."""


Derivation: TypeAlias = Callable[[NodeStep], Verdict]
IndexRoute: TypeAlias = Callable[[NodeStep], Routed]
_DERIVATIONS: dict[str | type, Derivation] = {}
_ROUTES: dict[str, tuple[IndexRoute, Callable[[NodeStep], bool] | None]] = {}


def derives(*operations: str | type) -> Callable[[Derivation], Derivation]:
    """Register for operation names (several to a string), node names or Function classes."""

    def register(derivation: Derivation) -> Derivation:
        for entry in operations:
            keys: Sequence[str | type] = entry.split() if isinstance(entry, str) else [entry]
            _DERIVATIONS.update(dict.fromkeys(keys, derivation))
        return derivation

    return register


def routes(
    operations: str, when: Callable[[NodeStep], bool] | None = None
) -> Callable[[IndexRoute], IndexRoute]:
    def register(route: IndexRoute) -> IndexRoute:
        _ROUTES.update(dict.fromkeys(operations.split(), (route, when)))
        return route

    return register


def derive(step: NodeStep) -> Routed:
    layout, sole = step.layout, step.layout.sole
    if step.count == 1 or sole == NOBODY:
        return layout if layout.period == 1 else Layout.whole(NOBODY)
    try:
        if sole is None:
            verdict = _derived(step)
            if (verdict is UNKNOWN or verdict is None) and (route := _route(step)):
                return route(step)
            return verdict or _crossed(step)
        # A loop over the records. A route shows which part of a batch this turn has taken.
        if route := _route(step):
            found = route(step)
            return layout if layout.period == 1 and isinstance(found, Mixed) else found
        if layout.period == 1:
            return layout
        found = _derived(step) or _crossed(step)
        # The operation mixes the part that was taken with the rest, so all of it is this record's.
        return Layout.whole(sole) if found is UNKNOWN and _is_known(step.node) else found
    except AttributeError:
        if nodes.is_custom(step.node):
            raise
        return UNKNOWN  # This torch release saves something else in this node.


def withdraw(operation: str) -> None:
    """Leave an operation to the probe. That would not refuse a BatchNorm, so this still does."""
    _ROUTES.pop(operation, None)
    if (derivation := _DERIVATIONS.get(operation)) is None:
        return

    @derives(operation)
    def only_interactions(step: NodeStep) -> Verdict:
        with suppress(Exception):
            if derivation(step) is INTERACTS:
                return INTERACTS
        return UNKNOWN


def _derivation(node: Node) -> Derivation | None:
    operation, find = nodes.operation(node), _DERIVATIONS.get
    own = None if operation else find(nodes.function_class(node) or "")
    return own or find(nodes.name(node)) or find(operation)


def _is_known(node: Node) -> bool:
    """For ``sample_dims``, unknown means only that it does not say."""
    return not nodes.is_custom(node) and is_declared(node)


def is_declared(node: Node) -> bool:
    return _derivation(node) is not None


def _route(step: NodeStep) -> IndexRoute | None:
    route, when = _ROUTES.get(nodes.operation(step.node), (None, None))
    return route if when is None or when(step) else None


def _derived(step: NodeStep) -> Verdict | None:
    """None where the derivation needs the one dimension that decides the owner, and none does."""
    derivation = _derivation(step.node)
    try:
        return UNKNOWN if derivation is None else derivation(step)
    except _NoAxisError:
        return None


def _crossed(step: NodeStep) -> Routed:
    """Follow each dimension on its own. An element has an owner only where all of them agree."""
    lines = by_dimension(step.grid()).values()
    layouts = (Layout.of(line, step.shape, step.count) for line in lines)
    verdicts = [_derived(replace(step, layout=layout)) for layout in layouts]
    grids = [found.grid(step.input_shape) for found in verdicts if isinstance(found, Layout)]
    if SHARED in verdicts or not grids:
        return SHARED if SHARED in verdicts else UNKNOWN
    return Claim(reduce(lambda first, second: np.where(first == second, first, NOBODY), grids))

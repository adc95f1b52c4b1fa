"""Carrying ownership from an operation's output down to its inputs, from shapes and settings."""

import enum
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from eachgrad.graph import nodes
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Node, Shape


class Mixed(enum.Enum):
    SHARED = "every sample uses the same elements"
    INTERACTS = "the operation makes each sample depend on the others"
    UNKNOWN = "only a probe can tell"


SHARED, INTERACTS, UNKNOWN = Mixed.SHARED, Mixed.INTERACTS, Mixed.UNKNOWN
Verdict: TypeAlias = Layout | Mixed


class Step:
    """One output of a node, whose layout is known, and one input, whose layout is wanted."""

    def __init__(
        self, node: Node, output: int, layout: Layout, shape: Shape, slot: int, input_shape: Shape
    ) -> None:
        self.node = node
        self.output = output
        self.layout = layout
        self.shape = shape
        self.slot = slot
        self.input_shape = input_shape

    @cached_property
    def axis(self) -> tuple[int, int]:
        axis = self.layout.axis(self.shape)
        if axis is None:
            raise _NoAxisError
        return axis

    @property
    def dim(self) -> int:
        """The output's dimension along which the samples lie."""
        return self.axis[0]

    @property
    def cycle(self) -> int:
        """After this many indices along ``dim``, the owners repeat."""
        return self.axis[1] * self.layout.period

    def setting(self, attribute: str) -> Any:
        return nodes.setting(self.node, attribute)

    def dims(self, attribute: str, rank: int | None = None) -> set[int]:
        """Saved dimensions, counted from the input's front. None or none at all means every one."""
        rank = max(len(self.input_shape) if rank is None else rank, 1)
        saved = self.setting(attribute)
        saved = (saved,) if isinstance(saved, int) else saved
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


Derivation: TypeAlias = Callable[[Step], Verdict]
_DERIVATIONS: dict[str | type, Derivation] = {}


def derives(*operations: str | type) -> Callable[[Derivation], Derivation]:
    """Register for operation names (several to a string), node names or Function classes."""

    def register(derivation: Derivation) -> Derivation:
        for entry in operations:
            keys: Sequence[str | type] = entry.split() if isinstance(entry, str) else [entry]
            _DERIVATIONS.update(dict.fromkeys(keys, derivation))
        return derivation

    return register


def derive(step: Step) -> Verdict:
    if step.layout.period == 1:
        return Layout(1, 1, step.layout.owners)  # All of it is one sample's, whatever it does.
    keys = (nodes.function_class(step.node), nodes.name(step.node), nodes.operation(step.node))
    derivation = next((_DERIVATIONS[key] for key in keys if key in _DERIVATIONS), None)
    try:
        return UNKNOWN if derivation is None else derivation(step)
    except _NoAxisError:
        return UNKNOWN
    except AttributeError:
        if nodes.is_custom(step.node):
            raise
        return UNKNOWN  # This torch release saves something else in this node.

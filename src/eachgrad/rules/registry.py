"""Registering and finding rules."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import torch

from eachgrad.errors import InvalidArgument
from eachgrad.forms import Form
from eachgrad.graph import derive, nodes
from eachgrad.rules.site import Site

SHARED: Final = "shared"
"""In a ``sample_dims`` answer: every sample uses all of this input."""

NodeKind: TypeAlias = str | type[torch.autograd.Function]
Compute: TypeAlias = Callable[[Site], Form]
SampleDims: TypeAlias = Callable[[Any, int], Sequence[int | str | None] | None]


@dataclass(frozen=True)
class Rule:
    compute: Compute
    when: Callable[[Site], bool]
    reads: tuple[str, ...]
    takes_any_layout: bool = False  # It finds the owners itself, without ``Site.by_sample``.

    def applies_to(self, site: Site) -> bool:
        if not (self.takes_any_layout or site._is_regular_enough()):
            return False
        return all(nodes.saves(site.node, name) for name in self.reads) and self.when(site)


_RULES: dict[tuple[NodeKind, int | None], list[Rule]] = defaultdict(list)


def add_rule(operation: NodeKind, slot: int | None, added: Rule) -> None:
    """A slot of None stands for every slot, in a node that has any number of inputs."""
    _RULES[operation, slot].insert(0, added)


def _check_operation(operation: NodeKind) -> None:
    is_function = isinstance(operation, type) and issubclass(operation, torch.autograd.Function)
    if not (is_function or isinstance(operation, str)):
        raise InvalidArgument(
            f"Cannot register for {operation!r}: rules belong to autograd operations, not modules. "
            "Give a torch.autograd.Function subclass, or a node's name such as 'MmBackward0'."
        )


def batch_first(site: Site) -> bool:
    return site.along(0)


def rule(
    operation: NodeKind,
    slot: int,
    *,
    when: Callable[[Site], bool] = batch_first,
    reads: Sequence[str] = (),
) -> Callable[[Compute], Compute]:
    """Register a function that gives the per-sample gradients of one input of an operation.

    Args:
        operation: a ``torch.autograd.Function`` subclass, or a node's name.
        slot: the input's position among the operation's tensor inputs.
        when: whether the rule applies; by default, where the samples lie along dimension 0.
            Elsewhere an earlier rule applies, or the generic path.
        reads: the names that the rule gives to ``Site.saved``. If a torch release no longer saves
            one, the rule is passed over.
    """
    _check_operation(operation)

    def register(compute: Compute) -> Compute:
        add_rule(operation, slot, Rule(compute, when, tuple(reads)))
        return compute

    return register


def withdraw_rules(operation: str) -> None:
    """Leave every overload of one of torch's operations, such as ``Mul``, to the generic path."""
    for key in [*_RULES]:
        if isinstance(key[0], str) and nodes.without_overload(key[0]) == operation:
            del _RULES[key]


def find_rule(site: Site) -> Compute | None:
    """The newest rule that applies at ``site.slot``. The site is made ready for it."""
    name = nodes.name(site.node)
    for key in ((nodes.function_class(site.node), site.slot), (name, site.slot), (name, None)):
        for candidate in _RULES.get(key, ()):  # type: ignore[arg-type]
            if candidate.applies_to(site):
                if not str(getattr(candidate.compute, "__module__", "")).startswith("eachgrad."):
                    site._use_long_pieces()
                return candidate.compute
    return None


def sample_dims(operation: NodeKind) -> Callable[[SampleDims], SampleDims]:
    """Register where an operation's inputs hold their samples, so that it needs no probe.

    The function gets the node (a Function's ``ctx``) and the dimension along which the samples lie
    in an output. It returns one entry per tensor input: the dimension that matches it index for
    index, ``SHARED``, or None if a probe should decide. None alone leaves them all to the probe.
    This is a promise that the engine does not test; ``eachgrad.check`` does.
    """
    _check_operation(operation)

    def register(dims: SampleDims) -> SampleDims:
        @derive.derives(operation)
        def derivation(step: derive.NodeStep) -> derive.Verdict:
            answer = dims(step.node, step.dim)
            dim = answer[step.slot] if answer is not None and step.slot < len(answer) else None
            if isinstance(dim, int):
                return step.to(dim + len(step.input_shape) if dim < 0 else dim)
            return derive.SHARED if dim == SHARED else derive.UNKNOWN

        return dims

    return register

"""On a release of torch newer than those tested, checking what we know of a node against autograd.

Rules, derivations and carries read what a node saved, which a release may change without notice.
So the first time that a graph holds an operation, a tiny case of it is built. Its node is called
once for each sample, as the generic path would, and whatever disagrees with that is withdrawn.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from eachgrad import releases
from eachgrad.forms import Dense
from eachgrad.graph import derive, families, nodes  # noqa: F401  (families registers derivations)
from eachgrad.graph.claims import Claims
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node
from eachgrad.internals import tree_leaves
from eachgrad.rules import registry
from eachgrad.rules.audit_cases import CASES, DEVICE_CASES, Operands
from eachgrad.rules.carry import find_carry
from eachgrad.rules.site import Site, SiteVisit

_SAMPLES = 2
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-2}  # A device may round float32 to TF32.

_lock = threading.Lock()
_audited: set[str] = set()
_without_carry: set[str] = set()


def audit(graph: Iterable[Node]) -> None:
    """Check each operation of ``graph`` that has not been checked yet, if the release needs it."""
    if not releases.is_newer_than_tested():
        return
    with _lock:
        for node in graph:
            operation = nodes.operation(node)
            if operation not in _audited and (t := _operands_for(operation, node)):
                # A new thread has none of the caller's modes, autocast or saved-tensor hooks.
                with ThreadPoolExecutor(1) as thread:
                    faults = thread.submit(disagreements, operation, t).result()
                _audited.add(operation)
                _withdraw(operation, faults)


def may_carry(node: Node) -> bool:
    return not (_without_carry and nodes.operation(node) in _without_carry)


def _operands_for(operation: str, node: Node) -> Operands | None:
    if operation in CASES:
        return Operands(torch.device("cpu"), torch.float64)
    if operation in DEVICE_CASES and (device := nodes.metadata((node, 0)).device).type != "meta":
        return Operands(device, torch.float32)
    return None


@dataclass(frozen=True)
class _NodeTrial:
    """One input of a node, with the samples laid along one dimension of one output."""

    step: derive.NodeStep
    grads: list[Tensor | None]  # For each output of the node.
    own_grads: Tensor  # [samples, *output], with zeros for the other samples' elements.
    expected: Tensor  # [samples, *input]

    def is_met_by(self, found: Tensor) -> bool:
        if found.shape != self.expected.shape:
            return False
        scale = self.expected.abs().max().clamp(min=1e-3)
        return bool((found - self.expected).abs().max() <= _TOLERANCE[scale.dtype] * scale)


def _rule_agrees(trial: _NodeTrial) -> bool:
    site = Site(trial.step.node, {trial.step.output: trial.step.layout}, _SAMPLES)
    site.slot = trial.step.slot
    compute = registry.find_rule(site)
    with SiteVisit(site, trial.grads, nodes.Saved()) as visit:
        return compute is None or trial.is_met_by(visit.form(site.slot, compute).dense())


def _derivation_agrees(trial: _NodeTrial) -> bool:
    """To call an input shared or unknown is never wrong, only slow."""
    claims = Claims(trial.step.input_shape, _SAMPLES)
    claims.add(trial.step.node, derive.derive(trial.step))
    if (layout := claims.layout()) is None:
        return True
    return trial.is_met_by(torch.stack([*map(layout.only, trial.expected, range(_SAMPLES))]))


def _carry_agrees(trial: _NodeTrial) -> bool:
    carry = find_carry((trial.step.node, trial.step.output), trial.step.slot)
    return carry is None or trial.is_met_by(carry(Dense(trial.own_grads)).dense())


_CHECKS: dict[str, Callable[[_NodeTrial], bool]] = {
    "rule": _rule_agrees,
    "derivation": _derivation_agrees,
    "carry": _carry_agrees,
}


def disagreements(operation: str, t: Operands) -> list[str]:
    """Which of the rule, the derivation and the carry cannot be shown to agree with autograd."""
    trials: list[_NodeTrial] = []
    # Autograd's thread for the device may be the very one that waits for this.
    with suppress(Exception), torch.autograd.set_multithreading_enabled(False):
        results = tree_leaves((CASES | DEVICE_CASES)[operation](t))
        with torch.no_grad():
            trials = [trial for edge in _edges(results, operation) for trial in _trials(edge, t)]
    return [kind for kind, agrees in _CHECKS.items() if not _always(agrees, trials)]


def _always(agrees: Callable[[_NodeTrial], bool], trials: list[_NodeTrial]) -> bool:
    with suppress(Exception), torch.no_grad():  # A changed node can break a rule in any way.
        return bool(trials) and all(map(agrees, trials))
    return False


def _edges(results: list[object], operation: str) -> list[Edge]:
    """The outputs of each of the operation's nodes that ``results`` depend on."""
    edges = [nodes.edge_of(x) for x in results if isinstance(x, Tensor) and x.requires_grad]
    for node, _ in edges:  # It grows.
        edges += [edge for edge in node.next_functions if edge[0] is not None and edge not in edges]
    return [edge for edge in dict.fromkeys(edges) if nodes.operation(edge[0]) == operation]


def _trials(edge: Edge, t: Operands) -> Iterator[_NodeTrial]:
    node, output = edge
    shape = tuple(nodes.metadata(edge).shape)
    grad = t.constant(*shape).to(nodes.metadata(edge).dtype)

    def alone(grad: Tensor) -> list[Tensor | None]:
        return [grad if k == output else None for k in range(nodes.output_count(node))]

    for dim in (dim for dim, length in enumerate(shape) if length % _SAMPLES == 0):
        layout = Layout.along(shape, dim, _SAMPLES, shape[dim] // _SAMPLES)
        own_grads = torch.stack([layout.only(grad, sample) for sample in range(_SAMPLES)])
        calls = [nodes.call(node, alone(own.clone())) for own in own_grads]
        for slot, child in enumerate(node.next_functions):
            if child[0] is not None:
                zeros = nodes.zeros(child)
                rows = [zeros if (row := call[slot]) is None else row for call in calls]
                ends = output, layout, shape, slot, tuple(zeros.shape)
                step = derive.NodeStep(node, *ends, _SAMPLES, nodes.Saved())
                yield _NodeTrial(step, alone(grad), own_grads, torch.stack(rows))


def _withdraw(operation: str, faults: list[str]) -> None:
    if "rule" in faults:
        registry.withdraw_rules(operation)
    if "carry" in faults:
        _without_carry.add(operation)
    if "derivation" in faults:
        derive.withdraw(operation)
    if faults:
        warnings.warn(
            f"torch {torch.__version__} is newer than eachgrad has been tested with, and what "
            f"eachgrad knows of its {operation} operation ({', '.join(faults)}) failed a check "
            "against autograd. Gradients stay exact, by a slower path. Upgrade eachgrad, or use "
            f"torch {'.'.join(map(str, releases.NEWEST_TESTED))}.",
            stacklevel=2,
        )

"""``explain``: how the engine treats each parameter, and why it is slow where it is."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import Tensor

from eachgrad.forms import Form
from eachgrad.gradients.api import run_pass
from eachgrad.gradients.arguments import Parameters
from eachgrad.gradients.plan import Plan
from eachgrad.gradients.regions import find_regions
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Node

_MOST_NAMES = 4  # In one cell of the table.


@dataclass(frozen=True)
class Treatment:
    """How one parameter's per-sample gradients are found."""

    uses: tuple[str, ...]
    """The autograd node of each site that leads to the parameter."""
    form: str
    """The form of its gradients: ``generic`` where a site has no rule, ``zero`` where unused."""
    kernel: str
    """The method behind its unmasked norms."""
    why_slow: str | None
    """None where the parameter takes a fast rule and stays factored."""


@dataclass(frozen=True)
class Explanation:
    """The result of ``explain``. Print it for a table."""

    parameters: dict[str, Treatment]
    """For each name, its ``uses``, ``form``, ``kernel`` and ``why_slow``, as in the table."""
    probed: tuple[str, ...]
    """The autograd nodes below which ownership could not be derived, and was probed."""
    passes: int
    """Backward passes: one, and the probe's."""

    def __str__(self) -> str:
        rows = [("parameter", "uses", "form", "kernel", "why slow")]
        for name, entry in self.parameters.items():
            uses = [f"{n} × {use}" if n > 1 else use for use, n in Counter(entry.uses).items()]
            rows.append((name, _listed(uses), entry.form, entry.kernel, entry.why_slow or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        ending = "Ownership was derived: one backward pass."
        if self.probed:
            places = ", ".join(self.probed)
            ending = f"Ownership was probed below {places}: {self.passes} backward passes."
        return "\n".join([*lines, ending])

    __repr__ = __str__


def explain(losses: Tensor, model: Parameters) -> Explanation:
    """Return each parameter's uses, form and kernel, and why it is slow if so. Keeps the graph.

    >>> import torch
    >>> model = torch.nn.Linear(3, 1)
    >>> print(explain(model(torch.ones(4, 3))[:, 0], model))
    parameter  uses            form            kernel            why slow
    weight     AddmmBackward0  outer products  product of norms
    bias       AddmmBackward0  dense           sum of squares
    Ownership was derived: one backward pass.
    """
    run = run_pass(losses, model, retain_graph=True)
    plan, arrived = run.plan, run.carry()
    uses = _uses(plan)
    treatments = {name: Treatment((), "zero", "", None) for name in plan.targets}
    for name, edge in plan.targets.items():
        if edge in arrived:
            treatments[name] = Treatment(uses[edge], *arrived[edge].describe(), None)
    for region in find_regions(plan, arrived, run.replays):
        if region.replays:
            form, kernel = "generic", "one call per sample"
            why = f"no rule for {_named([replay.node for replay in region.replays])}"
            if plan.ownership.interaction is not None:
                why += f"; samples interact in {plan.ownership.interaction}"
        else:
            form, kernel = _described(list(region.seeds.values())), "vector-Jacobian products"
            through = [node for node in region.members if plan.graph.inputs[node]]
            why = f"made dense, to go through {_named(through)}"
        for name, edge in region.targets.items():
            treatments[name] = Treatment(uses[edge], form, kernel, why)
    probed = tuple(sorted(plan.ownership.probed_below))
    return Explanation(treatments, probed, 1 + plan.ownership.probe_passes)


def _uses(plan: Plan) -> dict[Edge, tuple[str, ...]]:
    above: dict[Edge, dict[tuple[Node, int], None]] = defaultdict(dict)  # Ordered sets.
    for node in plan.graph.order:
        for slot, child in plan.graph.inputs[node].items():
            if node in plan.ownership.shared:
                for edge in plan.graph.edges(node):
                    above[child].update(above[edge])
            elif child[0] in plan.ownership.shared:
                above[child][node, slot] = None
    return {edge: tuple(nodes.name(n) for n, _ in above[edge]) for edge in plan.targets.values()}


def _described(forms: list[Form]) -> str:
    return " + ".join(dict.fromkeys(form.describe()[0] for form in forms))


def _named(members: list[Node]) -> str:
    return _listed(sorted(set(map(nodes.name, members))))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))

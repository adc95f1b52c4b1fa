"""Deciding, before the backward pass, how each parameter's gradients will be found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.graph import hooks, nodes
from eachgrad.graph.layout import NOBODY, Layout
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.ownership import Ownership
from eachgrad.graph.passes import nodes_that_run
from eachgrad.graph.scaling import Scaler, Scaling
from eachgrad.graph.walk import Graph, spans_ranks
from eachgrad.rules.audit import audit, may_carry
from eachgrad.rules.carry import Carry, find_carry
from eachgrad.rules.registry import Compute, find_rule
from eachgrad.rules.site import Site


@dataclass
class SitePlan:
    site: Site
    layouts: dict[int, Layout]  # By output.
    rules: dict[int, Compute] = field(default_factory=dict)  # By slot.
    replayed: list[int] = field(default_factory=list)  # The slots that take the generic path.


class Plan:
    """The sites between ``root``, which has the samples on dimension 0, and the parameters.

    Below the sites, forms are carried to the parameters where they can be. The other edges there
    are ``pulled``: dense gradients go through them by vector-Jacobian products.

    A plan may begin inside a graph: ``start`` is then the edge and its regular layout, and ``root``
    only lends its shape, dtype and device.
    """

    def __init__(
        self,
        root: Tensor,
        parameters: Mapping[str, Tensor],
        start: tuple[Edge, Layout] | None = None,
    ) -> None:
        edge = nodes.edge_of(root) if start is None else start[0]
        self._start = None if start is None else start[1]
        self.root = root
        self.count = len(root) if self._start is None else self._start.period
        self.parameters = dict(parameters)
        self.targets = {name: nodes.edge_of(tensor) for name, tensor in parameters.items()}
        self.graph = Graph(edge, self.targets.values())
        audit(self.graph.order)
        self.may_have_hooks = hooks.may_have_hooks(self.graph)
        hooks.check_parameter_hooks(parameters)
        self.ownership = self.find_ownership()
        self.sites: dict[Node, SitePlan] = {}
        self.carries: dict[Edge, list[tuple[Edge, Carry]]] = {}
        self.pulled: set[Edge] = set()
        for node in self.graph.order:
            if node in self.ownership.shared:
                self._plan_shared(node)
            else:
                self._plan_site(node)
        self.running = nodes_that_run(self.graph, self.sites)

    @property
    def needs_graph_afterwards(self) -> bool:
        """Whether a rule or the generic path will read a node that the pass would have freed."""
        if self.graph.has_empty or not self.running.isdisjoint(self.ownership.shared):
            return True
        return any(plan.replayed and node in self.running for node, plan in self.sites.items())

    @property
    def scaler(self) -> Scaler:
        return partial(Scaling, unscaled=self.ownership.nonlinear)

    def find_ownership(self) -> Ownership:
        if spans_ranks(self.graph.root[0]):
            raise EachgradError(
                "The model is sharded across ranks, where per-sample gradients and private "
                "training work, but this does not. Load its checkpoint into an unsharded model."
            )
        return Ownership(self.root, self.graph, self._start)

    def carry_through(self, output: Edge, slot: int) -> Carry | None:
        return find_carry(output, slot) if may_carry(output[0]) else None

    def _plan_site(self, node: Node) -> None:
        inputs = self.graph.inputs[node]
        slots = [slot for slot, (child, _) in inputs.items() if child in self.ownership.shared]
        if not slots:
            return
        layouts = {edge[1]: self.ownership.layouts[edge] for edge in self.graph.edges(node)}
        if all(layout.sole == NOBODY for layout in layouts.values()):
            return
        plan = self.sites[node] = SitePlan(Site(node, layouts, self.count), layouts)
        for slot in slots:
            plan.site.slot = slot
            if (compute := find_rule(plan.site)) is not None:
                plan.rules[slot] = compute
            else:
                _refuse_counting_over_the_batch(node, self.count)
                plan.replayed.append(slot)
                self.pulled.add(inputs[slot])

    def _plan_shared(self, node: Node) -> None:
        edges, inputs = self.graph.edges(node), self.graph.inputs[node]
        if self.pulled.isdisjoint(edges):
            found = {(e, slot): self.carry_through(e, slot) for e in edges for slot in inputs}
            carries = {key: carry for key, carry in found.items() if carry is not None}
            if len(carries) == len(found):
                for edge in edges:
                    self.carries[edge] = [(inputs[slot], carries[edge, slot]) for slot in inputs]
                return
        self.pulled.update(edges, inputs.values())


def _refuse_counting_over_the_batch(node: Node, count: int) -> None:
    is_lookup = not nodes.is_custom(node) and nodes.saves(node, "scale_grad_by_freq")
    if is_lookup and count > 1 and nodes.setting(node, "scale_grad_by_freq"):
        raise EachgradError(
            f"{nodes.name(node)} has scale_grad_by_freq=True, which counts tokens over the whole "
            "batch, so one sample would change the others' gradients. Set it to False."
        )

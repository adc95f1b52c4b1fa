"""Running a plan: one backward pass turns each site's output gradient into forms."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.forms import Dense, Form, Ragged, Scaled, added, in_units
from eachgrad.gradients.plan import Plan
from eachgrad.gradients.regions import Region, Replay, find_regions, settle_small_regions
from eachgrad.gradients.result import GradientSource, PerSampleGradients, exact_arithmetic
from eachgrad.gradients.tuned_backward import tuning
from eachgrad.graph import hooks, nodes
from eachgrad.graph.nodes import Edge, Grads, Node
from eachgrad.graph.passes import visit_gradients
from eachgrad.rules.carry import Carry
from eachgrad.rules.site import SiteVisit


class Pass:
    """One backward pass from ``plan.root``. A plan serves many cotangents if the graph is kept."""

    def __init__(
        self, plan: Plan, cotangent: Tensor, *, retain_graph: bool, compact: bool = False
    ) -> None:
        self.plan = plan
        self._compact = compact  # Whether forms give up their factors where that saves memory.
        self.forms: dict[Edge, list[Form]] = defaultdict(list)  # What arrives at each edge.
        self.replays: list[Replay] = []
        self._saved = nodes.Saved()
        self._versions: list[tuple[Tensor, int]] = []
        with exact_arithmetic(plan.root.device):
            self.run(cotangent, retain_graph or plan.needs_graph_afterwards)
        del self._saved

    def run(self, cotangent: Tensor, retain_graph: bool) -> None:
        plan, graph = self.plan, self.plan.graph
        if graph.root[0] in plan.ownership.shared:  # The losses are a parameter, or a view of one.
            rows = [plan.ownership.start.only(cotangent, n) for n in range(plan.count)]
            self.forms[graph.root].append(Dense(torch.stack(rows)))
        with ExitStack() as stack:
            check, scaling, rescaled, ours = None, None, set[Node](), set[int]()
            if graph.has_float16 and plan.sites:
                entries = {graph.root: cotangent}
                scaling = plan.scaler(graph.inputs, plan.ownership.layouts, plan.count, entries)
                rescaled = scaling.visited & plan.running.union(plan.sites)
                ours = stack.enter_context(scaling.following())
            if plan.may_have_hooks:  # In every pass: a clamp may bite on one cotangent alone.
                shared = plan.ownership.shared
                watch = hooks.watching(graph, cotangent, plan.running, plan.sites, shared, ours)
                check = stack.enter_context(watch)

            def visit(node: Node, grads: Grads) -> Grads | None:
                if check is not None:
                    check(node, grads)
                if scaling and node in rescaled:
                    grads = scaling.rescaled(node, grads)
                if node in plan.sites:
                    self.visit_site(node, grads, scaling.units(node) if scaling else None)
                if node in tuned:
                    tuned[node]()
                return grads if node in rescaled else None

            tuned = stack.enter_context(tuning(plan))
            visited = plan.sites | tuned | dict.fromkeys(rescaled)
            visit_gradients(cotangent, graph, visited, visit, retain_graph=retain_graph)
        hooks.note_finished_pass()
        if any(internals.version(tensor) != version for tensor, version in self._versions):
            raise EachgradError(
                "A backward function changed its incoming gradient in place, and another layer "
                "needs that gradient. Make the function work on a copy."
            )
        self._versions.clear()

    def visit_site(self, node: Node, grads: Grads, units: Tensor | None = None) -> None:
        if all(grad is None for grad in grads):
            return
        planned, inputs = self.plan.sites[node], self.plan.graph.inputs[node]
        with SiteVisit(planned.site, grads, self._saved) as visit:
            for slot, compute in planned.rules.items():
                form = self.kept(visit.form(slot, compute), units)
                self.forms[inputs[slot]].append(form)
                self._versions += [(tensor, internals.version(tensor)) for tensor in form.tensors()]
        if planned.replayed:
            edges = {slot: inputs[slot] for slot in planned.replayed}
            self.replays.append(Replay(node, tuple(grads), planned.layouts, edges, units))
            self._versions += [
                (grad, internals.version(grad)) for grad in grads if grad is not None
            ]

    def kept(self, form: Form, units: Tensor | None) -> Form:
        form = form.compacted() if self._compact else form
        return form if units is None else in_units(form, units)

    def gradients(self) -> PerSampleGradients:
        plan = self.plan
        with exact_arithmetic(plan.root.device):
            arrived = self.carry()
            if not self._compact:
                arrived = {edge: _ordinary(form) for edge, form in arrived.items()}
            forms = {
                name: arrived[edge]
                for name, edge in plan.targets.items()
                if edge in arrived and edge not in plan.pulled
            }
            source = self.source(forms, find_regions(plan, arrived, self.replays))
        self.replays = []
        return PerSampleGradients(source, {})

    def source(self, forms: dict[str, Form], regions: Sequence[Region]) -> GradientSource:
        plan, lazy = self.plan, settle_small_regions(regions, forms)
        return GradientSource(
            plan.parameters, plan.count, plan.root.device, forms, lazy, plan.ownership.interaction
        )

    def carry(self) -> dict[Edge, Form]:
        """The form at each parameter and each pulled edge. This uses up ``forms``."""
        plan, arrived = self.plan, {}
        kept = plan.pulled.union(plan.targets.values())
        for node in plan.graph.order:
            for edge in plan.graph.edges(node) if node in plan.ownership.shared else ():
                if forms := self.forms.pop(edge, None):
                    form = forms[0] if len(forms) == 1 else added(list(map(_true_to_size, forms)))
                    if edge in kept:
                        arrived[edge] = form
                    for child, carry in plan.carries.get(edge, ()):
                        self.forms[child].append(_carried(form, carry))
        return arrived


def _carried(form: Form, carry: Carry) -> Form:
    return form.through(carry) if isinstance(form, (Ragged, Scaled)) else carry(form)


def _true_to_size(form: Form) -> Form:
    return form.widened() if isinstance(form, Scaled) else form


def _ordinary(form: Form) -> Form:
    """Curvature reads the factors themselves, so they are wide, and have a row for each sample."""
    return (form.padded() if isinstance(form, Ragged) else form).widened()

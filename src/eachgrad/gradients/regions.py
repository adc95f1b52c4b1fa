"""The exact generic path: dense gradients, a few samples at a time, through autograd's own nodes.

A region is a connected piece of the graph below the sites that forms cannot be carried through,
such as weight standardisation, with the sites above it that have no rule.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form, base
from eachgrad.gradients.plan import Plan
from eachgrad.graph import nodes
from eachgrad.graph.containment import FiniteInputs
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.scaling import Scaler, is_narrow
from eachgrad.precision import widened
from eachgrad.releases import graph_keeper

# The backward of each of these has a batching rule, so that `vmap` neither warns nor loops.
_BATCHABLE = frozenset(
    """
    AccumulateGrad Add Addmm Alias Bmm Cat Clone Div Exp Expand LinalgVectorNorm Mean Mm
    Mul Mv Neg Permute Pow ReshapeAlias Rsqrt Select Slice Sqrt Squeeze Stack Std Sub Sum T Tanh
    ToCopy Transpose UnsafeView Unsqueeze Var VarMean View
    """.split()  # noqa: SIM905
)
_LOOP_ABOVE_VALUES = 2**17  # Larger gradients gain nothing from `vmap`, and fall out of the cache.

Pull: TypeAlias = Callable[[Mapping[Edge, Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Replay:
    """A site without a rule: its node is called once per sample, on that sample's gradient."""

    node: Node
    grads: tuple[Tensor | None, ...]
    layouts: Mapping[int, Layout]  # By output.
    edges: Mapping[int, Edge]  # By slot.
    units: Tensor | None  # What each sample's gradients must be multiplied by.

    @property
    def sole(self) -> int | None:
        """The only sample that takes part, as in a loop over the records."""
        samples = {layout.sole for layout in self.layouts.values()}
        return samples.pop() if len(samples) == 1 else None

    def run(self, sample: int) -> Iterator[tuple[Edge, Tensor]]:
        if not any(layout.has(sample) for layout in self.layouts.values()):
            return
        own = [
            None if grad is None or k not in self.layouts else self.layouts[k].only(grad, sample)
            for k, grad in enumerate(self.grads)
        ]
        results = nodes.call(self.node, own)
        for slot, edge in self.edges.items():
            if (grad := results[slot]) is not None:
                yield edge, grad if self.units is None else widened(grad) * self.units[sample]


@dataclass
class Region:
    count: int
    holds_samples: bool  # If so, one sample's NaN may meet the zeros that silence it.
    targets: dict[str, Edge] = field(default_factory=dict)
    seeds: dict[Edge, Form] = field(default_factory=dict)
    replays: list[Replay] = field(default_factory=list)
    members: list[Node] = field(default_factory=list)
    scaler: Scaler | None = None  # If any of its gradients are float16.
    keeper: Tensor | None = None

    @property
    def size(self) -> int:
        """How many values one sample's gradients have."""
        return sum(prod(nodes.metadata(edge).shape) for edge in self.targets.values())

    @property
    def can_sum_first(self) -> bool:
        """Whether a weighted sum may go through once: the backward pass is linear, and precise."""
        edges = [(node, k) for node in self.members for k in range(nodes.output_count(node))]
        narrow = any(nodes.metadata(edge).dtype.itemsize < 4 for edge in edges)
        return not (
            self.replays or self.holds_samples or narrow or any(map(nodes.is_custom, self.members))
        )

    @property
    def device(self) -> torch.device:
        device: torch.device = nodes.metadata(next(iter(self.targets.values()))).device
        return device

    @property
    def _is_simple(self) -> bool:
        return _BATCHABLE.issuperset(map(nodes.operation, self.members))

    def tensors(self) -> list[Tensor]:
        held = [grad for replay in self.replays for grad in replay.grads if grad is not None]
        return held + [tensor for form in self.seeds.values() for tensor in form.tensors()]

    def pieces(self) -> Iterator[tuple[slice, dict[str, Form]]]:
        """Every parameter's dense gradients, for one bounded run of samples after another."""
        values_each = self.size + sum(prod(form.shape) for form in self.seeds.values())
        batchable = not (self.replays or self.holds_samples) and values_each <= _LOOP_ABOVE_VALUES
        batchable = batchable and self._is_simple and self.scaler is None
        pull = self.repeatable_pull()
        for samples in base.chunks(self.count, values_each, self.device):
            seeds = {edge: form.select(samples).dense() for edge, form in self.seeds.items()}
            stacked = None
            if batchable:
                with suppress(RuntimeError):  # As for a sparse factor. A real fault raises again.
                    stacked = torch.vmap(partial(self._pull_tuple, pull))(tuple(seeds.values()))
            if stacked is None:
                rows = [
                    self.one_sample(sample, {e: grads[row] for e, grads in seeds.items()}, pull)
                    for row, sample in enumerate(range(samples.start, samples.stop))
                ]
                stacked = [torch.stack(column) for column in zip(*rows, strict=True)]
            yield samples, dict(zip(self.targets, map(Dense, stacked), strict=True))

    def settled(self) -> dict[str, Form]:
        pieces = [piece for _, piece in self.pieces()]
        return {
            name: Dense(torch.cat([piece[name].dense() for piece in pieces]))
            for name in self.targets
        }

    def pull(self, seeds: Mapping[Edge, Tensor]) -> list[Tensor]:
        """The parameters' gradients, given those that enter the region."""
        targets = list(self.targets.values())
        if set(seeds) <= set(targets) and not any(node.next_functions for node in self.members):
            grads: Sequence[Tensor | None] = [seeds.get(edge) for edge in targets]
        elif not seeds:
            grads = [None] * len(targets)
        elif self.scaler is None:
            grads = _backward(seeds, targets)
        else:
            scaling = self.scaler(seeds, set(targets))
            with scaling.following(), ExitStack() as hooks:
                for node in scaling.visited:
                    hooks.enter_context(node.register_prehook(partial(scaling.rescaled, node)))
                _backward(seeds, targets)
            grads = [scaling.sums.get(edge) for edge in targets]
        return [_filled(grad, edge) for grad, edge in zip(grads, targets, strict=True)]

    def repeatable_pull(self) -> Pull:
        """``pull``, without a checkpoint's forward pass in each call.

        That would take N times the batch, and draw dropout's masks under ``vmap``. The pull is
        linear, so differentiating it twice gives the same map, on a graph of its own.
        """
        is_plain = self._is_simple and not (self.replays or self.holds_samples or self.scaler)
        if not (is_plain and any(map(nodes.has_packed, self.members))):
            return self.pull
        targets = list(self.targets.values())
        with torch.enable_grad():
            entering = [nodes.zeros(edge).requires_grad_() for edge in self.seeds]
            directions = [nodes.zeros(edge).requires_grad_() for edge in targets]
            ends = nodes.gradient_edges(list(self.seeds)), nodes.gradient_edges(targets)
            pulled = torch.autograd.grad(*ends, entering, create_graph=True, allow_unused=True)
            used = [k for k, grad in enumerate(pulled) if grad is not None]
            outputs, weights = [pulled[k] for k in used], [directions[k] for k in used]
            pushed = torch.autograd.grad(outputs, entering, weights, create_graph=True)

        def pull(seeds: Mapping[Edge, Tensor]) -> list[Tensor]:
            grads = torch.autograd.grad(
                pushed, directions, list(seeds.values()), retain_graph=True, allow_unused=True
            )
            return list(map(_filled, grads, targets))

        return pull

    def _pull_tuple(self, pull: Pull, grads: tuple[Tensor, ...]) -> list[Tensor]:
        return pull(dict(zip(self.seeds, grads, strict=True)))

    def one_sample(self, sample: int, seeds: Mapping[Edge, Tensor], pull: Pull) -> list[Tensor]:
        grads = pull(self._entering(sample, seeds))
        is_alone = self.count == 1 or not (self.replays or self.holds_samples)
        if is_alone or all(grad.isfinite().all() for grad in grads):
            return grads
        # Is the NaN this sample's own? Only then does the result depend on what stands in for it.
        with FiniteInputs(1.0):
            first = pull(self._entering(sample, seeds))
        with FiniteInputs(0.5):
            second = pull(self._entering(sample, seeds))
        pairs = zip(first, second, strict=True)
        return [torch.where(one == other, one, torch.nan) for one, other in pairs]

    @cached_property
    def _replays_of(self) -> dict[int | None, list[Replay]]:
        found = defaultdict(list)
        for replay in self.replays:
            found[replay.sole].append(replay)
        return found

    def _entering(self, sample: int, seeds: Mapping[Edge, Tensor]) -> dict[Edge, Tensor]:
        entering = dict(seeds)
        for replay in (*self._replays_of[None], *self._replays_of[sample]):
            for edge, grad in replay.run(sample):
                entering[edge] = entering[edge] + grad if edge in entering else grad
        return entering


def _backward(seeds: Mapping[Edge, Tensor], targets: Sequence[Edge]) -> Sequence[Tensor | None]:
    grads: Sequence[Tensor | None] = torch.autograd.grad(
        nodes.gradient_edges(list(seeds)),
        nodes.gradient_edges(targets),
        list(seeds.values()),
        retain_graph=True,
        allow_unused=True,
    )
    return grads


def _filled(grad: Tensor | None, edge: Edge) -> Tensor:
    if grad is None:
        grad = nodes.zeros(edge)
    return widened(nodes.dense(grad))


def group_pulled_nodes(plan: Plan) -> dict[Node, Node]:
    """One representative per region, for each node with a pulled edge."""
    leaders = {node: node for node, _ in plan.pulled}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    groups = [[node, *(edge[0] for edge in plan.graph.inputs[node].values())] for node in leaders]
    for node, site in plan.sites.items():
        groups.append([plan.graph.inputs[node][slot][0] for slot in site.replayed])
    for group in groups:
        for member in group[1:]:
            leaders[leader(member)] = leader(group[0])
    return {node: leader(node) for node in leaders}


def find_regions(plan: Plan, forms: Mapping[Edge, Form], replays: Sequence[Replay]) -> list[Region]:
    leaders = group_pulled_nodes(plan)
    regions: dict[Node, Region] = defaultdict(
        lambda: Region(
            plan.count, plan.ownership.shares_activations, keeper=graph_keeper(plan.root)
        )
    )
    for name, edge in plan.targets.items():
        if edge in plan.pulled:
            regions[leaders[edge[0]]].targets[name] = edge
    for node in filter(leaders.__contains__, plan.graph.order):
        regions[leaders[node]].members.append(node)
    for region in regions.values() if plan.graph.has_float16 else ():
        inputs = {node: plan.graph.inputs[node] for node in region.members}
        layouts = {edge: Layout(1, 1) for node in inputs for edge in plan.graph.edges(node)}
        if any(map(is_narrow, layouts)):
            region.scaler = partial(plan.scaler, inputs, layouts, 1)
    for edge, form in forms.items():
        if edge in plan.pulled:
            regions[leaders[edge[0]]].seeds[edge] = form
    for replay in replays:
        regions[leaders[next(iter(replay.edges.values()))[0]]].replays.append(replay)
    return [region for region in regions.values() if region.seeds or region.replays]


def settle_small_regions(regions: Sequence[Region], forms: dict[str, Form]) -> list[Region]:
    """Move regions into ``forms`` while one chunk holds them all. Returns the others.

    A settled region is worked out once however often it is read, and lets go of the graph.
    """
    room, lazy = base.CHUNK_VALUES, []
    for region in sorted(regions, key=lambda region: region.size):
        room -= region.count * region.size
        if room < 0:
            lazy.append(region)
        else:
            forms.update(region.settled())
    return lazy

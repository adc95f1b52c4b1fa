"""Planning a pass that every rank can follow in step, or refusing on every rank."""

from collections.abc import Mapping
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from eachgrad.errors import EachgradError
from eachgrad.forms import Form, Piece, move
from eachgrad.gradients.plan import Plan
from eachgrad.graph import derive, nodes
from eachgrad.graph.families.dtensor import in_place
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.ownership import Ownership
from eachgrad.graph.scaling import Scaler
from eachgrad.graph.walk import is_collective
from eachgrad.parallel.collectives import AllSum, Exchange, Fork, Gather, Take
from eachgrad.parallel.dtensor import FromLocal, ToLocal
from eachgrad.parallel.per_sample.scaling import AgreedScaling
from eachgrad.parallel.per_sample.summed import Summed
from eachgrad.parallel.ranks import Ranks, digest
from eachgrad.parallel.reducing import BestOfRanks
from eachgrad.rules.carry import Carry

derive.derives(AllSum, Fork, BestOfRanks, FromLocal, ToLocal)(in_place)


@derive.derives(Gather, Take)
def _across_a_partition(step: derive.NodeStep) -> derive.Verdict:
    return step.unless(step.dim == step.node.partition.dim)


@derive.derives(Exchange)
def _across_a_dimension(step: derive.NodeStep) -> derive.Verdict:
    return step.unless(step.dim == step.node.dim)


def _ranks_of(node: Node, device: torch.device) -> list[Ranks]:
    kind = nodes.function_class(node)
    if kind in (FromLocal, ToLocal):
        return [Ranks(node.spread.mesh, dim, device) for dim in range(node.spread.mesh.ndim)]
    if kind is BestOfRanks:
        return list(node.across)
    return [node.partition.ranks if kind in (Gather, Take) else node.ranks]


class _DerivedOwnership(Ownership):
    def probe_from(self, position: int) -> None:
        raise EachgradError(
            f"Cannot tell which sample owns what below {', '.join(sorted(self.probed_below))}. One "
            "process would find out with extra backward passes, but the ranks of a sharded model "
            "could disagree about those. Keep the batch unsharded and on a dimension of its own, "
            "and declare a custom Function's with eachgrad.rules.sample_dims."
        )


class ShardedPlan(Plan):
    def __init__(self, root: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self._collectives: list[Node] = []
        self._device = root.device
        try:
            super().__init__(root, parameters)
        except Exception:
            self._dissenters("refused")
            raise
        script = [
            (nodes.name(node), node in self.running, *map(self._treatment, self.graph.edges(node)))
            for node in sorted(self._collectives, key=nodes.sequence_number)
            if node in self.graph.outputs and nodes.function_class(node) is not ToLocal
        ]
        replayed = [nodes.name(node) for node, site in self.sites.items() if site.replayed]
        if others := self._dissenters((self.count, list(parameters), script, replayed)):
            raise EachgradError(
                f"Ranks {others} cannot take the backward pass that rank 0 takes. Give every rank "
                "the same batch, loss and parameters, and leave no shard of a DTensor empty."
            )

    def _treatment(self, edge: Edge) -> tuple[bool, list[int] | None]:
        """Owners that came from indices hold on other ranks only if theirs are the same."""
        layout = self.ownership.layouts.get(edge)
        owners = None if layout is None else layout.owners
        return edge in self.pulled, None if owners is None else owners.samples.tolist()

    @property
    def ranks(self) -> list[Ranks]:
        """The mesh dimensions that the graph spans."""
        found = (r for node in self._collectives for r in _ranks_of(node, self._device))
        return list(dict.fromkeys(found))

    @property
    def scaler(self) -> Scaler:
        return partial(AgreedScaling, ranks=self.ranks, unscaled=self.ownership.nonlinear)

    def _dissenters(self, outcome: object) -> list[int]:
        """A disagreement along one dimension of a mesh is passed on along the next."""
        found: list[int] = []
        for ranks in self.ranks:
            differ, told = ranks.dissenters([digest(outcome), bool(found)])
            found = found or differ or told
        return found

    def find_ownership(self) -> Ownership:
        self._collectives = [node for node in self.graph.all_nodes if is_collective(node)]
        return _DerivedOwnership(self.root, self.graph)

    def carry_through(self, output: Edge, slot: int) -> Carry | None:
        """The form at a DTensor parameter is that of its local tensor."""
        node = output[0]
        kind, source = nodes.function_class(node), node.next_functions[slot]
        if kind is Fork:
            return partial(Summed, ranks=node.ranks)
        if kind is Take:
            partition = node.partition
            piece = Piece(self.graph.shapes[source], partition.dim, range(*partition.own))
            return lambda form: Summed(move(form, piece), partition.ranks)
        if kind is ToLocal:
            return _unchanged if source in self.sharded_targets else None
        return super().carry_through(output, slot)

    @cached_property
    def sharded_targets(self) -> dict[Edge, DTensor]:
        named = self.parameters.items()
        return {self.targets[name]: p for name, p in named if isinstance(p, DTensor)}


def _unchanged(form: Form) -> Form:
    return form

"""The engine's pass and generic path, adapted so that the ranks stay in step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from eachgrad.errors import EachgradError, NotSeparable
from eachgrad.forms import Form, Ragged, Scaled, base
from eachgrad.gradients.api import one_process
from eachgrad.gradients.backward import Pass
from eachgrad.gradients.regions import Pull, Region, Replay
from eachgrad.gradients.result import (
    GradientSource,
    PerSampleGradients,
    exact_arithmetic,
    source_of,
)
from eachgrad.graph import nodes
from eachgrad.graph.families.dtensor import DTENSOR_NODES
from eachgrad.graph.nodes import Edge, Grads, Node
from eachgrad.graph.walk import is_collective, spans_ranks
from eachgrad.kernels.devices import chunk_values
from eachgrad.parallel.dtensor import Spread, gathered, to_local
from eachgrad.parallel.per_sample.plan import ShardedPlan
from eachgrad.parallel.per_sample.result import ShardedGradients
from eachgrad.parallel.ranks import Ranks


def run_sharded(losses: Tensor, parameters: Mapping[str, Tensor], **options: bool) -> Pass:
    if not spans_ranks(nodes.edge_of(losses)[0]):  # As above a sharded model that is frozen.
        return one_process(losses, parameters, **options)
    with torch.enable_grad():
        losses = gathered(losses)
    with exact_arithmetic(losses.device):
        plan = ShardedPlan(losses, parameters)
    return _ShardedPass(plan, torch.ones_like(losses), **options)


class _ShardedPass(Pass):
    plan: ShardedPlan

    def visit_site(self, node: Node, grads: Grads, units: Tensor | None = None) -> None:
        if nodes.name(node) in DTENSOR_NODES or any(isinstance(grad, DTensor) for grad in grads):
            raise EachgradError(
                f"The samples meet a parameter in {nodes.name(node)}, an operation on DTensors "
                "outside the sharded model. Move it into the model's forward method, or compute it "
                "on plain tensors from full_tensor()."
            )
        super().visit_site(node, grads, units)

    def kept(self, form: Form, units: Tensor | None) -> Form:
        """Buckets and units differ from rank to rank, so neither may reach a collective."""
        form = super().kept(form.padded() if isinstance(form, Ragged) else form, units)
        return form.widened() if isinstance(form, Scaled) else form

    def source(self, forms: dict[str, Form], regions: Sequence[Region]) -> GradientSource:
        plan = self.plan
        ranks, spreads = (
            plan.ranks,
            {edge: Spread.of(p) for edge, p in plan.sharded_targets.items()},
        )
        local = {
            name: to_local(parameter) if isinstance(parameter, DTensor) else parameter
            for name, parameter in plan.parameters.items()
        }
        in_step = [
            _ShardedRegion(**vars(region), spreads=spreads, ranks=ranks) for region in regions
        ]
        return GradientSource(
            local, plan.count, plan.root.device, forms, in_step, plan.ownership.interaction
        )

    def gradients(self) -> PerSampleGradients:
        return ShardedGradients(source_of(super().gradients()), {}, self.plan.parameters)


@dataclass
class _ShardedRegion(Region):
    spreads: Mapping[Edge, Spread] = field(default_factory=dict)  # Of the DTensor parameters.
    ranks: Sequence[Ranks] = ()

    @property
    def size(self) -> int:
        """Shards differ in size, so every rank takes one sample at a time."""
        return chunk_values(base.CHUNK_VALUES, self.device)

    @property
    def can_sum_first(self) -> bool:
        """Collectives are custom Functions, but linear ones."""
        others = [node for node in self.members if not is_collective(node)]
        return Region(
            self.count, self.holds_samples, replays=self.replays, members=others
        ).can_sum_first

    def repeatable_pull(self) -> Pull:
        return self.pull

    def pull(self, seeds: Mapping[Edge, Tensor]) -> list[Tensor]:
        spreads = self.spreads
        grads = super().pull(
            {e: spreads[e].wrap(g) if e in spreads else g for e, g in seeds.items()}
        )
        pairs = zip(self.targets.values(), grads, strict=True)
        return [spreads[edge].own_part(grad) if edge in spreads else grad for edge, grad in pairs]

    def one_sample(self, sample: int, seeds: Mapping[Edge, Tensor], pull: Pull) -> list[Tensor]:
        """A NaN makes the engine repeat a call, so it is contained before anything is sent."""
        entering = dict(seeds)
        for replay in self.replays:
            for edge, grad in self._replayed(replay, sample):
                entering[edge] = entering[edge] + grad if edge in entering else grad
        return pull(entering)

    def _replayed(self, replay: Replay, sample: int) -> list[tuple[Edge, Tensor]]:
        if is_collective(replay.node):  # It only moves values, so it makes no NaN of a zero.
            return list(replay.run(sample))
        edges = list(dict.fromkeys(replay.edges.values()))
        alone = Region(
            self.count, False, dict(zip(map(str, edges), edges, strict=True)), replays=[replay]
        )
        grads, failure = [], None
        try:
            grads = alone.one_sample(sample, {}, alone.pull)
        except NotSeparable as error:
            failure = error
        failed = torch.tensor(failure is not None)
        for ranks in self.ranks:
            failed = ranks.combined(failed.to(ranks.device_for()))
        if failed:
            raise failure or NotSeparable(
                f"On another rank, one sample makes {nodes.name(replay.node)} return NaN, which "
                "cannot be kept from the others. Remove the sample, or run the samples one by one."
            )
        return list(zip(edges, grads, strict=True))

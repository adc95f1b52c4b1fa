"""Private training of a ``fully_shard`` model. Each rank clips its own records.

The clipped sums are reduce-scattered a few parameters at a time, so a rank keeps only its shards of
the total. It adds noise to those alone, from its own part of the key's stream.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from eachgrad.errors import EachgradError, InvalidArgument, NotSeparable
from eachgrad.gradients import PerSampleGradients
from eachgrad.gradients.api import one_process
from eachgrad.gradients.result import Weights, last_sums, source_of
from eachgrad.internals import local_part
from eachgrad.parallel.dtensor import Spread
from eachgrad.parallel.fsdp import units
from eachgrad.parallel.fsdp.exchange import ShardExchange
from eachgrad.parallel.fsdp.gathering import Gathering
from eachgrad.parallel.ranks import Ranks
from eachgrad.parallel.state_dicts import whole_states
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.processes import AddNoise, Change, Tensors
from eachgrad.privacy.processes.several import SeveralProcesses

_PARTS = 2**31  # Of a stream, shared out among the shards.


@dataclass(frozen=True)
class _Passes:
    exchange: ShardExchange
    gathering: Gathering
    groups: list[dict[str, units.Weight]]  # The trained weights, as the exchange takes them.


class FullyShardedProcesses(SeveralProcesses):
    shards_gradients = True

    def __init__(self, model: nn.Module, distributed: Any) -> None:
        units.reshard(model)
        mesh = units.mesh_of(model)
        super().__init__(model, distributed)
        ranks = [dist.get_rank()]
        if self._replicas is not None:
            ranks = dist.get_process_group_ranks(self._replicas.group)
        if sorted(ranks) != (holders := sorted(mesh.mesh.flatten().tolist())):
            raise InvalidArgument(
                f"fully_shard has spread the model over ranks {holders}, which must be the ones "
                "that split the batch. Leave distributed= out, or give it those ranks' group."
            )
        device = next(model.parameters()).device
        self._holders = Ranks(mesh, mesh.ndim - 1, device)
        self._copies = Ranks(mesh, 0, device) if mesh.ndim == 2 else None
        self._modules, self.topology = [model], one_process
        self._passes: _Passes | None = None

    def _model_ranks(self) -> None:
        """No rank needs another's records."""

    def _ranks_with_copies(self, tensor: Tensor) -> Ranks | None:
        return self._copies if isinstance(tensor, DTensor) else self._replicas

    def start(self, settings: object, records: Records, parts: Mapping[str, Any]) -> None:
        if (average := parts.get("average")) is not None:
            self._modules += [average] if isinstance(average, nn.Module) else []
            self.settle()
            if not isinstance(average, nn.Module) or _spreads(average) != _spreads(self.model):
                raise InvalidArgument(
                    "average must be sharded as the model is. Build torch's AveragedModel before "
                    "fully_shard, and then shard average.module in the same way."
                )
        found = [(unit.policy, len(unit.weights)) for unit in units.units_of(self.model)]
        super().start((settings, found), records, parts)

    def settle(self) -> None:
        for module in self._modules if self._passes is None else ():
            units.reshard(module)

    @contextmanager
    def passes(self) -> Iterator[None]:
        with self._open({}):
            yield

    @contextmanager
    def _open(self, parameters: Tensors) -> Iterator[_Passes]:
        """A rank that is done, or has failed, goes on serving its shards until all are."""
        self.settle()
        found = units.units_of(self.model)
        names = {id(parameter): name for name, parameter in parameters.items()}
        trained = [w for unit in found for w in unit.weights if id(w.parameter) in names]
        exchange = ShardExchange(found, trained, self._holders)
        groups = [{names[id(w.parameter)]: w for w in group} for group in exchange.groups]
        self._passes = passes = _Passes(exchange, Gathering(self.model, found, exchange), groups)
        try:
            with passes.gathering.installed():
                yield passes
        except Exception:
            exchange.finish()
            raise
        else:
            exchange.finish()
        finally:
            self._passes = None

    @property
    def _now(self) -> _Passes:
        assert self._passes is not None, "The model runs only inside passes() or total()."
        return self._passes

    def losses(self, batch_losses: Callable[[Any], Tensor], batch: Any) -> Tensor:
        with self._now.gathering.forward():
            return batch_losses(batch)

    def leaves(self, parameters: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: self._now.gathering.leaf(p) for name, p in parameters.items()}

    @contextmanager
    def altered(self, parameters: Mapping[str, Tensor], change: Change) -> Iterator[None]:
        trained = set(map(id, parameters.values()))

        def alter(parameter: Tensor, whole: Tensor) -> None:
            generator = torch.Generator().manual_seed(0)  # The same each time that it is gathered.
            if id(parameter) in trained and (values := change(whole, generator)) is not None:
                whole.copy_(values)

        with super().altered(_plain(parameters), change), self._now.gathering.altered(alter):
            yield

    def last_sums(self, grads: PerSampleGradients, weights: Weights) -> Iterator[Tensors]:
        return last_sums(grads, weights, ([name] for name in source_of(grads).parameters))

    def sum_for_step(self, grads: PerSampleGradients, weights: Weights) -> Tensors:
        """Return only the sums of parameters that are not sharded."""
        groups = list(map(list, self._now.groups))
        rest = source_of(grads).parameters.keys() - {name for group in groups for name in group}
        pieces = last_sums(grads, weights, [*groups, list(rest)])
        try:
            for number in range(len(groups)):
                self._hand_in(number, next(pieces))
            return next(pieces)
        except NotSeparable as error:  # The run would add these records a second time.
            raise EachgradError(str(error)) from error

    def _hand_in(self, number: int, sums: Tensors) -> None:
        group = self._now.groups[number]
        if own := {weight: sums.pop(name) for name, weight in group.items() if name in sums}:
            self._now.exchange.add(number, own)

    def total(self, own_sum: Callable[[], Tensors], parameters: Tensors) -> Tensors:
        """For a sharded parameter, the result is this rank's shard."""
        opened: list[_Passes] = []

        def plain_sums() -> Tensors:
            with self._open(parameters) as passes:
                opened.append(passes)
                sums = own_sum()
                for number in range(len(passes.groups)):  # Of people who took several passes.
                    self._hand_in(number, sums)
                return sums

        sums = super().total(plain_sums, _plain(parameters))
        shards = opened[0].exchange.totals(self._copies)
        return sums | {name: shards[w] for group in opened[0].groups for name, w in group.items()}

    def noised(
        self, add_noise: AddNoise, sums: Tensors, parameters: Tensors, stream: Stream, keep: Tensors
    ) -> Tensors:
        """Ranks that hold the same values draw the same noise, and all others draw their own."""
        plain = _plain(parameters)
        grads = add_noise(sums, plain, stream, keep) if plain else {}
        spreads = {n: Spread.of(p) for n, p in parameters.items() if isinstance(p, DTensor)}
        if spreads:
            stream.take_parts(_PARTS // self._holders.size * self._holders.rank)
            shards = {name: local_part(parameters[name]) for name in spreads}
            masks = {n: spreads[n].own_part(keep[n]) for n in spreads.keys() & keep.keys()}
            noisy = add_noise(sums, shards, stream, masks)
            grads |= {name: spread.wrap(noisy[name]) for name, spread in spreads.items()}
        return grads

    @contextmanager
    def whole_states(self, parts: Mapping[str, Any]) -> Iterator[None]:
        self.settle()
        with whole_states(parts.values()):
            yield


def _plain(parameters: Mapping[str, Tensor]) -> Tensors:
    return {name: p for name, p in parameters.items() if not isinstance(p, DTensor)}


def _spreads(module: nn.Module) -> list[Spread | None]:
    return [Spread.of(p) if isinstance(p, DTensor) else None for p in module.parameters()]

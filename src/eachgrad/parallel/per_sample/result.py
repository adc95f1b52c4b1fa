"""A rank's own per-sample gradients, presented as the whole model's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from eachgrad.errors import EachgradError
from eachgrad.gradients import PerSampleGradients, arguments
from eachgrad.gradients.result import GradientSource
from eachgrad.kernels.masking import masked
from eachgrad.parallel.dtensor import Spread
from eachgrad.parallel.ranks import Ranks, checksum


class ShardedGradients(PerSampleGradients):
    """Every method is collective. Results shaped like a DTensor parameter are DTensors.

    Norms and inner products are over the whole model, and are plain tensors.
    """

    def __init__(
        self, local: GradientSource, keep: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> None:
        super().__init__(local, keep)
        self._parameters = parameters
        self._spreads = {n: Spread.of(p) for n, p in parameters.items() if isinstance(p, DTensor)}
        self._checksums = self._weight_checksums()

    def masked(self, keep: Mapping[str, Tensor]) -> PerSampleGradients:
        arguments.check_masks(keep, self._parameters)
        masks = self._masks_with(self._own_parts(keep))
        result = ShardedGradients(self._source, masks, self._parameters)
        result._checksums = self._checksums
        return result

    def stack(self) -> dict[str, Tensor]:
        spreads = {name: spread.stacked(len(self)) for name, spread in self._spreads.items()}
        return _wrapped(super().stack(), spreads)

    def sum(self, weights: Tensor | Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        return _wrapped(super().sum(weights), self._spreads)

    def sum_of_squares(self) -> dict[str, Tensor]:
        return _wrapped(super().sum_of_squares(), self._spreads)

    def variance(self) -> dict[str, Tensor]:
        return _wrapped(super().variance(), self._spreads)

    def norms(self, *, by_parameter: bool = False) -> Any:
        own = super().norms(by_parameter=True)
        squares = self._over_shards({name: norms.square() for name, norms in own.items()})
        if by_parameter:
            return {name: values.sqrt() for name, values in squares.items()}
        return self._total(list(squares.values())).sqrt()

    def gram(self) -> Tensor:
        source = self._source
        with self._reading():
            parts = {name: source.zeros(name, len(self), len(self)) for name in self._parameters}
            for name, form in source.whole_forms():
                parts[name] += form.gram(self._keep.get(name))
            return self._total(list(self._over_shards(parts).values()))

    def dot(self, direction: Mapping[str, Tensor]) -> Tensor:
        arguments.check_direction(direction, self._parameters)
        source, own = self._source, self._own_parts(direction)
        with self._reading():
            parts = {name: source.zeros(name, len(self)) for name in self._parameters}
            for name, samples, form in source.pieces():
                along = own[name].to(form.device, form.dtype)
                parts[name][samples] = form.dot(masked(along, self._keep.get(name)))
            return self._total(list(self._over_shards(parts).values()))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        now = self._weight_checksums()
        if changed := [name for name in now if now[name] != self._checksums[name]]:
            raise EachgradError(
                f"'{changed[0]}' has changed in place, and its gradients depend on it. Read them "
                "before the optimiser's step, or run the forward pass again."
            )
        with super()._reading():
            yield

    def _weight_checksums(self) -> dict[str, int]:
        """Of the DTensors that regions read again: autograd misses a step on one of those."""
        source = self._source
        read = [name for region in source.regions for name in region.targets]
        sums = {name: checksum(source.parameters[name]) for name in read if name in self._spreads}
        return {name: int(value) for name, value in self._over_shards(sums).items()}

    def _own_parts(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        spreads = self._spreads
        with torch.no_grad():
            return {n: spreads[n].own_part(t) if n in spreads else t for n, t in tensors.items()}

    def _over_shards(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add up each sharded parameter's parts, in one all-reduce for each mesh dimension."""
        names: dict[Ranks, list[str]] = {}
        for name, spread in self._spreads.items():
            for mesh_dim, placement in enumerate(spread.placements):
                if placement.is_shard() and name in parts:
                    names.setdefault(Ranks(spread.mesh, mesh_dim), []).append(name)
        totals = dict(parts)
        for ranks, sharded in names.items():
            rows = ranks.combined(torch.stack([totals[name] for name in sharded]))
            totals |= {n: row.to(parts[n].dtype) for n, row in zip(sharded, rows, strict=True)}
        return totals


def _wrapped(local: Mapping[str, Tensor], spreads: Mapping[str, Spread]) -> dict[str, Tensor]:
    return {name: spreads[name].wrap(x) if name in spreads else x for name, x in local.items()}

"""Bounding each record's contribution to the sum."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.gradients import PerSampleGradients
from eachgrad.gradients.api import clipping_weights
from eachgrad.gradients.result import Weights, last_sum

_KINDS = ("flat", "per_layer", "automatic", "adaptive")
_STABILITY = 0.01  # γ of automatic clipping (Bu, Wang, Zha and Karypis, 2023).


@dataclass(frozen=True)
class Adaptation:
    """Moves the bound towards a quantile of the norms (Andrew et al., 2021)."""

    quantile: float = 0.5
    rate: float = 0.2
    deviation: float | None = None  # Of the count's noise. By default it follows the batch's size.
    # Far beyond these, the squares of norms near the bound would leave float32's range.
    least: float = 1e-10
    most: float = 1e10

    def next_bound(self, bound: float, unclipped: float) -> float:
        """From the released share of records that were within ``bound``."""
        change = min(-self.rate * (unclipped - self.quantile), math.log(self.most / bound) + 1)
        return min(max(bound * math.exp(change), self.least), self.most)


@dataclass(frozen=True)
class Clipper:
    """A rule that keeps every record's gradient within ``bound`` in the L2 norm."""

    kind: str
    bound: float
    layer_bounds: dict[str, float] | None = None
    adaptation: Adaptation | None = None

    @classmethod
    def create(
        cls, kind: str, max_norm: float | Mapping[str, float], quantile: float = 0.5
    ) -> Self:
        if kind not in _KINDS:
            raise InvalidArgument(f"clipping must be one of {_KINDS}, not {kind!r}.")
        adaptation = Adaptation(arguments.probability("clip_quantile", quantile))
        if kind != "adaptive" and adaptation != Adaptation():
            raise InvalidArgument('clip_quantile needs clipping="adaptive". Pass both.')
        if not isinstance(max_norm, Mapping):
            bound = arguments.positive("max_norm", max_norm)
            return cls(kind, bound, None, adaptation if kind == "adaptive" else None)
        if kind != "per_layer":
            raise InvalidArgument('A max_norm for each parameter needs clipping="per_layer".')
        bounds = {
            name: arguments.positive(f"max_norm[{name!r}]", bound)
            for name, bound in max_norm.items()
        }
        return cls(kind, math.hypot(*bounds.values()), bounds)

    def scaled_to(self, bound: float) -> Self:
        """The same rule with another bound, of which each layer keeps its share."""
        if bound == self.bound:
            return self
        shares = {name: part / self.bound for name, part in (self.layer_bounds or {}).items()}
        scaled = self.create(self.kind, {name: bound * x for name, x in shares.items()} or bound)
        return replace(scaled, adaptation=self.adaptation)

    def check_names(self, trained: Collection[str], known: Collection[str]) -> None:
        if self.layer_bounds is None:
            return
        missing = [name for name in trained if name not in self.layer_bounds]
        unknown = [name for name in self.layer_bounds if name not in known]
        if missing or unknown:
            raise InvalidArgument(
                "max_norm needs a bound for each trained parameter, keyed as named_parameters() "
                f"keys them. Missing: {missing}. Not held by the optimiser: {unknown}."
            )

    def sum(
        self,
        grads: PerSampleGradients,
        add_up: Callable[[PerSampleGradients, Weights], dict[str, Tensor]] = last_sum,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the clipped sum, and the norms [N] before clipping. This uses up ``grads``.

        A record whose norm is not finite has weight zero.
        """
        if self.kind == "per_layer":
            weights, norms = self.weights_by_layer(grads.norms(by_parameter=True))
            return add_up(grads, weights), norms
        norms = grads.norms()
        return add_up(grads, self._weights(norms)), norms

    def weights_by_layer(self, layers: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """From each parameter's norms [N], return its weights [N], and the whole norms."""
        norms = torch.linalg.vector_norm(torch.stack(list(layers.values())), dim=0)
        if self.kind != "per_layer":
            return dict.fromkeys(layers, self._weights(norms)), norms
        finite = norms.isfinite()
        bounds = self.layer_bounds or dict.fromkeys(layers, self.bound / math.sqrt(len(layers)))
        weights = {
            name: clipping_weights(layer, bounds[name]).where(finite, 0)
            for name, layer in layers.items()
        }
        return weights, norms

    def _weights(self, norms: Tensor) -> Tensor:
        if self.kind == "automatic":
            return (self.bound / (norms + _STABILITY)).where(norms.isfinite(), 0)
        return clipping_weights(norms, self.bound)

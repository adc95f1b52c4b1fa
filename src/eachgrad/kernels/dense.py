"""The norms and weighted sums of written-out gradients. A GPU takes them all in one launch.

Each is [samples, *shape], in any float dtype and with any strides, and all have the same samples.
Results are float32 or wider.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eachgrad.kernels import cuda
from eachgrad.kernels.devices import alike
from eachgrad.kernels.stock import dense as stock
from eachgrad.kernels.stock.dense import flat, squared_lengths
from eachgrad.kernels.stock.products import weighted
from eachgrad.kernels.switch import is_traced

__all__ = ["describe", "flat", "squared_lengths", "squared_norms", "weighted", "weighted_sums"]


def squared_norms(grads: Sequence[Tensor], keeps: Sequence[Tensor | None]) -> list[Tensor]:
    """Each sample's sum of squares over the coordinates in the mask: [samples] for each tensor."""
    return _by_kind("squared_norms", grads, keeps)


def weighted_sums(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """Σ weights[n] grads[n] for each tensor. A weight of zero gives zero, even for NaN."""
    if is_traced():  # A compiler fuses these into one pass over each.
        return [weighted(*pair).sum(0) for pair in zip(grads, weights, strict=True)]
    return _by_kind("weighted_sums", grads, weights)


def describe(grads: Tensor) -> str:
    if cuda.suits(grads):
        from eachgrad.kernels.cuda import dense as tuned

        if tuned.squared_norms.is_chosen([grads], [None]):
            return tuned.squared_norms.name
    return "sum of squares"


def _by_kind(job: str, grads: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for places in alike(grads):
        own = [grads[n] for n in places]
        kernels = cuda.kernels("dense") if cuda.suits(*own) else stock
        found = getattr(kernels, job)(own, [others[n] for n in places])
        results.update(zip(places, found, strict=True))
    return [results[n] for n in range(len(grads))]

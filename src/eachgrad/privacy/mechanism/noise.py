"""Turning a clipped sum into a gradient that may be released."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels.gaussian import add_gaussian, words_needed
from eachgrad.kernels.jobs import run_each
from eachgrad.kernels.switch import can_tune
from eachgrad.precision import wide_dtype
from eachgrad.privacy.mechanism.keystream import Stream

# Values per round. More would leave the cache; fewer would cost more in Python than they save.
_CHUNK = 1 << 19

_local = threading.local()


@dataclass(frozen=True)
class GaussianNoise:
    """Independent noise at each step, of deviation ``multiplier`` times the clipping bound."""

    multiplier: float

    def added(
        self,
        sums: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        stream: Stream,
        bound: float,
        divisor: float,
        keep: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        deviation = self.multiplier * bound
        return noisy_mean(sums, parameters, stream, deviation=deviation, divisor=divisor, keep=keep)


def noisy_mean(
    sums: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    stream: Stream,
    *,
    deviation: float,
    divisor: float,
    keep: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Return ``keep × (sum + deviation × N(0, 1)) / divisor`` for each parameter.

    A missing sum is zero. The sums are overwritten. Noise is added in the sum's precision, float32
    or wider, and only then is the result rounded to the parameter's dtype.
    """
    totals = {
        name: sums[name].contiguous() if name in sums else zero_sum(parameter)
        for name, parameter in parameters.items()
    }
    if deviation == 0:
        torch._foreach_div_(list(totals.values()), divisor)
    else:
        _add_noise(totals, keep or {}, stream, deviation, 1 / divisor)
    # Fused optimisers read a gradient in its parameter's memory order.
    return {
        name: totals[name]
        if totals[name].dtype == parameter.dtype and parameter.is_contiguous()
        else torch.empty_like(parameter).copy_(totals[name])
        for name, parameter in parameters.items()
    }


def _add_noise(
    totals: Mapping[str, Tensor],
    keep: Mapping[str, Tensor],
    stream: Stream,
    deviation: float,
    scale: float,
) -> None:
    """Each chunk has its own part of the stream, so the number of threads changes nothing."""
    chunks: list[tuple[Tensor, Tensor | None]] = []
    for name, total in totals.items():
        masks = _chunks(keep[name].contiguous()) if name in keep else itertools.repeat(None)
        chunks += zip(_chunks(total), masks, strict=False)
    parts = stream.take_parts(len(chunks))
    # The small ones come last, and fill the time that a thread would otherwise wait.
    order = sorted(range(len(chunks)), key=lambda number: -chunks[number][0].numel())

    def add_to_chunk(turn: int) -> None:
        number = order[turn]
        values, mask = chunks[number]
        words = stream.fill_from_part(parts[number], _buffer()[: words_needed(values.numel())])
        add_gaussian(values, words, deviation, scale, mask)

    large = sum(total.numel() for total in totals.values()) > _CHUNK
    run_each(add_to_chunk, len(chunks), threaded=large and can_tune(*totals.values()))


def _chunks(tensor: Tensor) -> Iterable[Tensor]:
    flat = tensor.view(-1)
    return flat.split(_CHUNK) if flat.numel() > _CHUNK else [flat] if flat.numel() else []


def _buffer() -> NDArray[np.uint32]:
    """This thread's room for random words. A fresh one would cost more in page faults."""
    if not hasattr(_local, "words"):
        _local.words = np.empty(words_needed(_CHUNK), np.uint32)
    words: NDArray[np.uint32] = _local.words
    return words


def zero_sum(parameter: Tensor) -> Tensor:
    """The clipped sum of no records."""
    return torch.zeros(parameter.shape, dtype=wide_dtype(parameter.dtype), device=parameter.device)

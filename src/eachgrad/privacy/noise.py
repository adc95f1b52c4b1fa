"""Turning a clipped sum into a gradient that may be released."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from eachgrad.kernels.gaussian import add_gaussian, words_needed
from eachgrad.privacy.keystream import Stream

# Values per round. Their random words stay in cache between the cipher and the transform.
_CHUNK = 1 << 18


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
    buffer = np.empty(words_needed(_CHUNK), np.uint32)
    grads = {}
    for name, parameter in parameters.items():
        total = sums[name].contiguous() if name in sums else zero_sum(parameter)
        if deviation == 0:
            total /= divisor
        else:
            values = total.view(-1)
            kept = keep[name].reshape(-1) if keep and name in keep else None
            for start in range(0, len(values), _CHUNK):
                part = values[start : start + _CHUNK]
                words = stream.fill(buffer[: words_needed(len(part))])
                mask = None if kept is None else kept[start : start + _CHUNK]
                add_gaussian(part, words, deviation, 1 / divisor, mask)
        # Fused optimisers read a gradient in its parameter's memory order.
        if total.dtype != parameter.dtype or not parameter.is_contiguous():
            total = torch.empty_like(parameter).copy_(total)
        grads[name] = total
    return grads


def zero_sum(parameter: Tensor) -> Tensor:
    """The clipped sum of no records."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)

"""Whether compiled code gave what the eager pass gave."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.privacy.tracing.calls import RecordedCall, TensorOutline

# By the bytes of a pass's narrowest float. Gradients get more room than values: where a ReLU's
# input rounds across zero, or a maximum to another place, they move by more than rounding.
_FOR_VALUES = {8: 1e-9, 4: 2e-3, 2: 5e-2}
_FOR_GRADIENTS = {8: 1e-6, 4: 3e-2, 2: 1.5e-1}


def values_agree(
    found: Sequence[Tensor], expected: Sequence[Tensor], lines: list[RecordedCall]
) -> bool:
    return _difference(found, expected) <= _FOR_VALUES[_narrowest(lines)]


def sums_agree(
    found: Sequence[Tensor], expected: Sequence[Tensor], lines: list[RecordedCall]
) -> bool:
    """Each has the losses first, then the sums, and the norms last."""
    parts = (_difference(found[part], expected[part]) for part in (slice(1, -1), slice(-1, None)))
    most = _FOR_GRADIENTS[_narrowest(lines)]
    return values_agree(found[:1], expected[:1], lines) and all(part <= most for part in parts)


def _narrowest(lines: list[RecordedCall]) -> int:
    dtypes = {x.dtype for line in lines for x in line.results if isinstance(x, TensorOutline)}
    return max(2, min((dtype.itemsize for dtype in dtypes if dtype.is_floating_point), default=8))


def _difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Over the norm of all the expected floats together."""
    wrong = whole = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return math.inf
        if ours.is_floating_point():
            is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            wrong += _squared_norm((ours - theirs).masked_fill_(is_same, 0))
            whole += _squared_norm(theirs.nan_to_num(0, 0, 0))
    return math.sqrt(wrong / max(whole, 1e-300))


def _squared_norm(values: Tensor) -> float:
    dtype = torch.float32 if values.is_mps else torch.float64
    return float(torch.linalg.vector_norm(values, dtype=dtype)) ** 2

"""Whitening before clipping. The matrices come from public batches, so ε is unchanged."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument

_LEAST_DAMPING = 1e-3  # With less, float32's rounding could be magnified past the bound.


@dataclass(frozen=True, eq=False)
class Whitening:
    """Before clipping, each weight's gradient g becomes ``g (A / mean eigenvalue + damping)^−½``.

    A is the second moment of the layer's inputs on public or synthetic batches.

    Args:
        batches: Batches as ``batch_losses`` takes them, in a list or a ``DataLoader``; or a
            function that returns one batch; or one batch, if it is a tensor, a tuple or a dict.
            **They must not come from the private records.** Any valid labels will do.
        damping: The larger it is, the milder the whitening.
        every: Steps between measurements of A.
        block: A wider A is cut into diagonal blocks of at most this size, which bounds the cost. A
            convolution with a larger patch is whitened over its channels alone.
    """

    batches: Any
    damping: float = 0.1
    every: int = 50
    block: int = 512

    def __post_init__(self) -> None:
        is_readable = isinstance(self.batches, Iterable) or callable(self.batches)
        if isinstance(self.batches, Iterator | str) or not is_readable:
            raise InvalidArgument(
                "whiten must be a list or DataLoader of public batches, which can be read many "
                f"times, or a function that returns one batch, not a {type(self.batches).__name__}."
            )
        expected = f"a finite number, {_LEAST_DAMPING} or more"
        checked = {
            "damping": arguments.number(
                "damping", self.damping, expected, lambda x: _LEAST_DAMPING <= x < float("inf")
            ),
            "every": arguments.count("every", self.every),
            "block": arguments.count("block", self.block),
        }
        vars(self).update(checked)


def batches_of(whitening: Whitening) -> Iterable[Any]:
    given = whitening.batches
    if isinstance(given, Tensor | tuple | Mapping):
        return [given]
    return given if isinstance(given, Iterable) else [given()]

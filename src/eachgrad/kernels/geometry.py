"""The shape of a convolution, apart from its data."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """A convolution's settings. All but the first and last have one entry per spatial dimension."""

    weight_shape: tuple[int, ...]  # [out, in / groups, *kernel]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight_shape[2:])

    @property
    def patch_size(self) -> int:
        """How many input values one output value reads."""
        return math.prod(self.weight_shape[1:])

    @property
    def weight_size(self) -> int:
        return math.prod(self.weight_shape)

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel."""
        return tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel, strict=True))

"""The shape of a convolution, apart from its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """A convolution's settings. All but the first and last have one entry per spatial dimension."""

    weight_shape: tuple[int, ...]  # [out, in / groups, *kernel]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(
        cls,
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> "Geometry":
        """From settings as PyTorch takes them, where one value may stand for every dimension."""
        dims = len(weight_shape) - 2
        steps, zeros, gaps = (tuple(s) * (dims // len(s)) for s in (stride, padding, dilation))
        return cls(tuple(weight_shape), steps, zeros, gaps, groups)

    @classmethod
    def of_product(cls, rows: int, columns: int, groups: int = 1) -> "Geometry":
        """A linear layer, as a convolution of one tap along its positions."""
        return cls((groups * rows, columns, 1), (1,), (0,), (1,), groups)

    def stacked(self) -> "Geometry":
        """The same convolution, applied to each slice of a new first spatial dimension."""
        shape = (*self.weight_shape[:2], 1, *self.kernel)
        return Geometry(
            shape, (1, *self.stride), (0, *self.padding), (1, *self.dilation), self.groups
        )

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight_shape[2:])

    @property
    def is_pointwise(self) -> bool:
        """Whether each output position reads the same input position, and no other."""
        return set(self.kernel + self.stride) == {1} and not any(self.padding)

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

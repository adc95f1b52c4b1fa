"""The per-sample gradients of a convolution's weight: outer products over image patches."""

from dataclasses import dataclass, replace
from functools import reduce

from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.forms.dense import Dense
from eachgrad.kernels import convolution
from eachgrad.kernels.convolution import Geometry
from eachgrad.precision import widened


@dataclass(frozen=True)
class Patches(Form):
    """``G[n]`` sums, over the positions of ``grads[n]``, its outer product with the patch there.

    A sample has several images where frames or windows are folded into the batch.
    """

    images: Tensor  # [samples, images, in, *size]
    grads: Tensor  # [samples, images, out, *output size]
    geometry: Geometry
    gradient: int = 1  # Which tensor is the output's gradient: 0 in a transposed convolution.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.weight_shape

    @property
    def _is_one_volume(self) -> bool:
        """Whether a sample fits the kernels' three spatial dimensions."""
        return self.images.shape[1] == 1 or len(self.geometry.kernel) < 3

    def _operands(self) -> tuple[Tensor, Tensor, Geometry]:
        """One row per sample. Several images become a dimension that the kernel does not span."""
        if self.images.shape[1] == 1:
            return self.images[:, 0], self.grads[:, 0], self.geometry
        return self.images.transpose(1, 2), self.grads.transpose(1, 2), self.geometry.stacked()

    def tensors(self) -> list[Tensor]:
        return [self.images, self.grads]

    def map(self, change: PerSampleMap) -> "Patches":
        return Patches(change(self.images), change(self.grads), self.geometry, self.gradient)

    def dense(self) -> Tensor:
        if self._is_one_volume:
            return convolution.weight_grads(*self._operands()).reshape(self.count, *self.shape)
        pairs = zip(self.images.unbind(1), self.grads.unbind(1), strict=True)
        return reduce(Tensor.add_, (convolution.weight_grads(*p, self.geometry) for p in pairs))

    def compacted(self) -> Form:
        if not self._is_one_volume:
            held = self.images.numel() + self.grads.numel()
            return Dense(self.dense()) if self.count * self.geometry.weight_size <= held else self
        operands = self._operands()
        if not convolution.is_worth_writing_out(*operands):
            return self
        return Dense(convolution.written_out(*operands).reshape(self.count, *self.shape))

    def scaled(self, factor: float) -> Form:
        return replace(self, grads=widened(self.grads) * factor)

    def describe(self) -> tuple[str, str]:
        operands = (self if self._is_one_volume else self.map(lambda t: t[:, :1]))._operands()
        return "patches", convolution.describe(*operands)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        if not self._is_one_volume:
            return super().squared_norms(keep)
        x, g, geometry = self._operands()
        keep = None if keep is None else keep.reshape(geometry.weight_shape)
        return convolution.squared_norms(x, g, geometry, keep)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        if weights is not None:
            weights = weights[:, None].expand(self.images.shape[:2]).flatten()
        x, g = self.images.flatten(0, 1), self.grads.flatten(0, 1)
        return convolution.weighted_sum(x, g, self.geometry, weights)

    def sum_of_squares(self) -> Tensor:
        if not self._is_one_volume:
            return super().sum_of_squares()
        return convolution.sum_of_squares(*self._operands()).reshape(self.shape)

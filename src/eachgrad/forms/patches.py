"""The per-sample gradients of a convolution's weight: outer products over image patches."""

from dataclasses import dataclass, replace

from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap
from eachgrad.kernels import convolution
from eachgrad.kernels.convolution import Geometry


@dataclass(frozen=True)
class Patches(Form):
    """``G[n]`` sums, over the positions of ``grads[n]``, its outer product with the patch there.

    A sample has several images where frames or windows are folded into the batch.
    """

    images: Tensor  # [samples, images, in, *size]
    grads: Tensor  # [samples, images, out, *output size]
    geometry: Geometry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.weight_shape

    @property
    def _one_image_each(self) -> bool:
        return self.images.shape[1] == 1

    def _operands(self) -> tuple[Tensor, Tensor, Geometry]:
        return self.images.flatten(0, 1), self.grads.flatten(0, 1), self.geometry

    def tensors(self) -> list[Tensor]:
        return [self.images, self.grads]

    def map(self, change: PerSampleMap) -> Form:
        return Patches(change(self.images), change(self.grads), self.geometry)

    def dense(self) -> Tensor:
        if self._one_image_each:
            return convolution.weight_grads(*self._operands())
        total = self.grads.new_empty(self.count, *self.shape)
        for n, operands in enumerate(zip(self.images, self.grads, strict=True)):
            total[n] = convolution.weighted_sum(*operands, self.geometry, None)
        return total

    def scaled(self, factor: float) -> Form:
        return replace(self, grads=self.grads * factor)

    def describe(self) -> tuple[str, str]:
        x, g, geometry = self._operands()
        return "patches", convolution.describe(x.shape, g.shape, geometry, x.dtype, x.device)

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        if self._one_image_each:
            return convolution.squared_norms(*self._operands(), keep)
        return super().squared_norms(keep)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        if weights is not None and not self._one_image_each:
            weights = weights[:, None].expand(self.images.shape[:2]).flatten()
        return convolution.weighted_sum(*self._operands(), weights)

    def sum_of_squares(self) -> Tensor:
        if self._one_image_each:
            return convolution.sum_of_squares(*self._operands())
        return super().sum_of_squares()

"""A form seen through weight standardisation: the layer used ``layer_norm`` of the parameter."""

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from eachgrad.forms.base import Form, PerSampleMap, guarded
from eachgrad.forms.patches import Patches
from eachgrad.kernels.waiting import mends_exactly

# With more positions than this, one more convolution costs more than a few dense passes.
_MOST_POSITIONS = 128
# A projection that leaves less than this share of the squares leaves too few digits to clip by.
_TRUSTED_SHARE = 2.0**-2


@dataclass(frozen=True)
class Standardised(Form):
    """Each row D of ``inner[n]`` becomes ``(D − mean(D) − unit × mean(D × unit)) × inverse``."""

    inner: Form
    unit: Tensor  # [rows, columns]: the standardised weight
    inverse: Tensor  # [rows, 1]: one over each row's deviation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def _patches(self) -> Patches | None:
        """The inner form, if its norms are worth finding without the gradients."""
        inner = self.inner
        if not isinstance(inner, Patches) or len(self.unit) != self.shape[0]:
            return None
        positions = inner.grads.shape[1] * prod(inner.grads.shape[3:])
        return inner if 0 < positions <= _MOST_POSITIONS and mends_exactly(self.device) else None

    def _projected(self, grads: Tensor) -> Tensor:
        """Apply the map, which is symmetric, to [samples, *shape]."""
        rows = grads.reshape(len(grads), *self.unit.shape)
        unit, inverse = self.unit.to(rows.dtype), self.inverse.to(rows.dtype)
        along_unit = (rows * unit).mean(2, keepdim=True)
        centred = rows - rows.mean(2, keepdim=True)
        return centred.addcmul_(unit, along_unit, value=-1).mul_(inverse).reshape(grads.shape)

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def map(self, change: PerSampleMap) -> Form:
        return replace(self, inner=self.inner.map(change))

    def dense(self) -> Tensor:
        return self._projected(self.inner.dense())

    def scaled(self, factor: float) -> Form:
        return replace(self, inverse=self.inverse * factor)

    def describe(self) -> tuple[str, str]:
        name, kernel = self.inner.describe()
        return f"standardised {name}", f"{kernel} + projection" if self._patches else "dense chunks"

    def squared_norms(self, keep: Tensor | None) -> Tensor:
        inner = self._patches
        if keep is not None or inner is None:
            return super().squared_norms(keep)
        inner = inner.map(lambda tensor: tensor.to(self.dtype))
        unit, inverse = self.unit.to(self.dtype), self.inverse.to(self.dtype)
        scaled = replace(inner, grads=inner.grads * inverse.view(-1, *[1] * (len(self.shape) - 2)))
        squares = scaled.squared_norms(None)
        along_one, along_unit = _row_products(scaled, unit.view(self.shape))
        # A row of `unit` is not quite of mean square 1 (eps) nor of mean 0 (rounding).
        removed = along_one.square() + along_unit.square() * (2 - unit.square().mean(1))
        removed -= 2 * along_one * along_unit * unit.mean(1)
        return guarded(self, squares - removed.sum(1) / unit.shape[1], squares, _TRUSTED_SHARE)

    def weighted_sum(self, weights: Tensor | None) -> Tensor:
        return self._projected(self.inner.weighted_sum(weights)[None])[0]

    def dot(self, direction: Tensor) -> Tensor:
        return self.inner.dot(self._projected(direction[None])[0])


def _row_products(form: Patches, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sum, and its inner product with that row of ``weight``: [samples, rows]."""
    geometry = form.geometry
    images, grads = (
        form.images.flatten(0, 1),
        form.grads.flatten(0, 1).unflatten(1, (geometry.groups, -1)),
    )
    settings = (
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        False,
        [0] * len(geometry.kernel),
    )

    def against(x: Tensor, kernel: Tensor) -> Tensor:
        output = torch.convolution(x, kernel, None, *settings, geometry.groups)
        for dim, size in enumerate(grads.shape[3:], 2):
            output = output.narrow(dim, 0, size)
        used = output.unflatten(1, (geometry.groups, -1))
        products: Tensor = (grads * used).flatten(3).sum(3)
        return products.reshape(form.count, -1, len(weight)).sum(1)

    summed = images.unflatten(1, (geometry.groups, -1)).sum(2)
    ones = weight.new_ones(geometry.groups, 1, *geometry.kernel)
    return against(summed, ones), against(images, weight)

"""Kronecker factors in BackPACK's convention: both sum over positions, and only ``A`` is over N."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from eachgrad.curvature import Block
from eachgrad.curvature.kronecker import FULL_UP_TO, Approximation, BlockSums, FactoredLayer, Use
from eachgrad.forms import Form, Patches, Reshape
from eachgrad.kernels.convolution import Geometry


class FactorSums(BlockSums):
    """With ``mean_inputs``, ``A`` is that of the batch's mean input."""

    def __init__(self, parameters: Mapping[str, Tensor], mean_inputs: bool) -> None:
        full = [name for name, p in parameters.items() if p.dim() < 2 or p.numel() <= FULL_UP_TO]
        super().__init__(parameters, Approximation(pools_inputs=False, pools_gradients=True), full)
        self._mean_inputs = mean_inputs
        self._warned = False

    def _layer(self, form: Form) -> FactoredLayer | None:
        layer = FactoredLayer.of(form)
        if layer is None or any(not isinstance(move, Reshape) for move, _ in layer.views):
            return None  # A list of factors cannot say that the weight's values were reordered.
        if layer.gradient == 0 or not all(isinstance(use, Patches) for use in layer.uses):
            return layer
        if not self._warned:
            self._warned = True
            warnings.warn(
                "As in BackPACK, the Kronecker factors of a transposed convolution describe "
                "weight.transpose(0, 1). Those of eachgrad.ggn describe the weight itself.",
                stacklevel=2,
            )
        return FactoredLayer([_as_ordinary(use) for use in layer.uses], (), 0)

    def _input_factor(self, layer: FactoredLayer) -> tuple[Tensor, float]:
        count, side = layer.uses[0].count, 1 - layer.gradient
        if self._mean_inputs:
            uses = [use.map(lambda tensor: tensor.mean(0, keepdim=True)) for use in layer.uses]
            return replace(layer, uses=uses).second_moment(side, pooled=False), count  # type: ignore[arg-type]
        return layer.second_moment(side, pooled=False).div_(count), count


def _as_ordinary(use: Use) -> Patches:
    """A transposed convolution is an ordinary one, mirrored, of its input spread out by zeros."""
    assert isinstance(use, Patches)
    inputs, grads, old = use.grads, use.images, use.geometry
    sizes = [(size - 1) * step + 1 for size, step in zip(inputs.shape[3:], old.stride, strict=True)]
    spread = inputs.new_zeros(*inputs.shape[:3], *sizes)
    spread[tuple(slice(None, None, step) for step in (1, 1, 1, *old.stride))] = inputs
    pads: list[int] = []
    for dim, size in enumerate(sizes):
        pads[:0] = (
            old.spans[dim] - 1 - old.padding[dim],
            grads.shape[3 + dim] + old.padding[dim] - size,
        )
    shape = (grads.shape[2], inputs.shape[2] // old.groups, *old.kernel)
    geometry = Geometry(shape, (1,) * len(sizes), (0,) * len(sizes), old.dilation, old.groups)
    space = list(range(3, inputs.dim()))
    return Patches(F.pad(spread, pads).flip(space), grads.flip(space), geometry)


def listed(block: Block) -> list[Tensor]:
    """The factors as matrices. Groups share one ``A``, and have their own blocks in ``B``."""
    if block.factors[0].dim() < 3:
        return list(block.factors)
    rows, columns = block.factors
    return [torch.block_diag(*rows), columns.mean(0)]

"""Measuring the inputs of a pass's layers, and whitening another pass's gradients by them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from eachgrad.forms import Form, moments
from eachgrad.forms.whitened import Axis, input_axis, input_moments, whitened
from eachgrad.gradients.result import PerSampleGradients, accumulate, exact_arithmetic, source_of
from eachgrad.kernels.full_precision import full_precision

WhitenerState = dict[str, tuple[Tensor, int, int]]


@dataclass(frozen=True)
class Whitener:
    """For some parameters, a block-diagonal matrix and the axis that it acts along."""

    matrices: Mapping[str, Tensor] = field(default_factory=dict)  # Each [blocks, size, size].
    axes: Mapping[str, Axis] = field(default_factory=dict)

    def state(self) -> WhitenerState:
        return {name: (matrix, *self.axes[name]) for name, matrix in self.matrices.items()}

    @classmethod
    def from_state(cls, state: WhitenerState, parameters: Mapping[str, Tensor]) -> Self:
        return cls(
            {name: matrix.to(parameters[name].device) for name, (matrix, _, _) in state.items()},
            {name: Axis(width, after) for name, (_, width, after) in state.items()},
        )

    def apply(self, grads: PerSampleGradients) -> None:
        """Change the gradients in place. Any mask applies to the result."""
        if self.matrices:
            source_of(grads).transform(self._whitened)

    def _whitened(self, name: str, form: Form) -> Form:
        matrix = self.matrices.get(name)
        return form if matrix is None else whitened(form, self.axes[name], matrix)


class InputMoments:
    """K-FAC's factor ``A = Σ x xᵀ`` of each layer, from passes that have kept their factors."""

    def __init__(self, largest_block: int) -> None:
        self.sums: dict[str, Tensor] = {}
        self._axes: dict[str, Axis] = {}
        self._largest_block = largest_block

    def add(self, grads: PerSampleGradients) -> None:
        with source_of(grads).reading():
            for name, form in source_of(grads).forms.items():
                axis = self._axes.get(name) or input_axis(form, self._largest_block)
                if axis and (found := input_moments(form, axis, self._largest_block)) is not None:
                    self._axes[name] = axis
                    accumulate(self.sums, {name: found})

    def whitener(self, damping: float) -> Whitener:
        """``(A / mean eigenvalue + damping)^−½``. The sums must be finite."""
        matrices = {}
        for name, total in self.sums.items():
            with exact_arithmetic(total.device), full_precision:
                mean = total.diagonal(dim1=1, dim2=2).sum() / self._axes[name].width
                # Inputs that were all zero say nothing, so that layer is left as it is.
                values, vectors = moments.spectrum(total / mean.where(mean > 0, 1))
                scales = torch.where(mean > 0, (values + damping).rsqrt(), 1)
                matrices[name] = (vectors * scales[:, None]) @ vectors.mT
        return Whitener(matrices, self._axes)

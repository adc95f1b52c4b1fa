"""Made-up records whose gradients are far above the bound, each along a direction of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.forms.whitened import Axis
from eachgrad.gradients.result import exact_arithmetic
from eachgrad.gradients.whitening import Whitener
from eachgrad.kernels.full_precision import full_precision
from eachgrad.precision import wide_dtype
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.people import PeopleRecords
from eachgrad.privacy.data.user_ids import People
from eachgrad.privacy.mechanism import Clipper

_MOST_CANARIES = 100_000  # In one run, of the planted and of the absent.
_ABSENT_PER_PLANTED = 10  # More would hardly narrow the confidence limits.
_ROOMY = 1000  # Under per-layer clipping, a smaller tensor would leave room for too few canaries.
_STRENGTH = 100  # A canary's gradient is this many times the first bound, and at least this long.
_ITEMS_PER_PERSON = 3


class CanaryReading(NamedTuple):
    """One step's gradient, as each canary sees it. A canary's own is at most 1 in the norm."""

    match: Tensor  # Its product with the canary's clipped gradient.
    energy: Tensor  # The product of that clipped gradient with itself.
    is_exposed: Tensor  # Whether a coordinate that the mask drops, and so has no noise, moved.


class _ParameterShare:
    """One parameter's part in the canaries. It lies from ``start`` among others, end to end."""

    def __init__(self, parameter: Tensor, places: Tensor, start: int, share: float) -> None:
        self.parameter, self._places, self._start = parameter, places, start
        self.share = share  # Of the bound, that a canary's part is clipped to.
        coordinates, is_inside = self.locate(torch.arange(len(places)))
        self.canaries, self.coordinates = is_inside.nonzero()[:, 0].cpu(), coordinates[is_inside]

    def locate(self, canaries: Tensor) -> tuple[Tensor, Tensor]:
        """Their coordinates in the flat parameter, and whether each has one there."""
        places = self._places[canaries.to(self._places.device)] - self._start
        coordinates = places.clamp(0, self.parameter.numel() - 1)
        return coordinates.to(self.parameter.device), (coordinates == places).to(
            self.parameter.device
        )


class Canaries:
    """The first ``planted`` are in the dataset. The ``absent`` show what noise alone looks like."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        clipper: Clipper,
        records: int,
        generator: np.random.Generator,
    ) -> None:
        self._generator = generator
        sizes = {name: p.numel() for name, p in parameters.items() if p.numel()}
        # Per-layer clipping lets a record reach the whole bound only by moving every tensor.
        is_per_layer, largest = clipper.kind == "per_layer", max(sizes.values())
        roomy = [[name] for name, size in sizes.items() if size >= min(_ROOMY, largest)]
        groups = roomy if is_per_layer else [list(sizes)]
        room = min(sum(sizes[name] for name in group) for group in groups)
        if room < 2:
            raise InvalidArgument("An audit needs a trained parameter of two or more elements.")
        self.planted = min(records, room // 2, _MOST_CANARIES)
        self.absent = min(room - self.planted, _ABSENT_PER_PLANTED * self.planted, _MOST_CANARIES)
        even = clipper.bound / math.sqrt(len(parameters) if is_per_layer else 1)
        bounds = clipper.layer_bounds or dict.fromkeys(parameters, even)
        self._nests: dict[str, _ParameterShare] = {}
        for group in groups:
            *starts, size = accumulate((sizes[name] for name in group), initial=0)
            chosen = generator.choice(size, self.planted + self.absent, replace=False)
            places = torch.from_numpy(chosen).to(parameters[group[0]].device)
            for name, start in zip(group, starts, strict=True):
                share = bounds[name] / clipper.bound
                self._nests[name] = _ParameterShare(parameters[name], places, start, share)
        self._frames: dict[str, _Frame] = {}
        self._strength = _STRENGTH * max(1, clipper.bound)

    def records_like(self, records: Records) -> Records:
        """As many records, read in the same way. Each is a number, and the lowest are canaries."""
        numbers = torch.from_numpy(self._generator.permutation(records.size))
        if not isinstance(records, PeopleRecords):
            return replace(records, dataset=numbers, collate_fn=None)
        items = numbers.repeat_interleave(_ITEMS_PER_PERSON)
        return replace(records, dataset=items, collate_fn=None, people=People.of(items, len(items)))

    def allow_for(self, whitener: Whitener, is_masked: bool) -> None:
        """Choose directions that are still at right angles once they are whitened."""
        self._frames = {
            name: _Frame.of(matrix, whitener.axes[name], is_masked)
            for name, matrix in whitener.matrices.items()
        }

    def losses(self, numbers: Tensor) -> Tensor:
        """Linear in the weights. A record that is no canary has no gradient."""
        is_canary, canaries, losses = numbers < self.planted, numbers.clamp(max=self.planted), []
        for name, nest in self._nests.items():
            (places, is_inside), frame = nest.locate(canaries), self._frames.get(name)
            width, after = frame.axis if frame else (1, 1)
            # A look-up of one line along the whitened axis keeps the gradients factored.
            table = nest.parameter.reshape(-1, width, after).mT.reshape(-1, width)
            lines = F.embedding(places // (width * after) * after + places % after, table)
            acts = is_inside & is_canary.to(lines.device)
            directions = acts[:, None].to(wide_dtype(lines.dtype)) * self._strength
            if frame:
                directions = frame.gradient_for(
                    directions * F.one_hot(places // after % width, width)
                )
            losses.append((lines * directions).sum(1).to(numbers.device))
        return torch.stack(losses).sum(0)

    def read(self, sums: Mapping[str, Tensor], keep: Mapping[str, Tensor]) -> CanaryReading:
        """From the released sums, over the bound."""
        match, energy, exposed = torch.zeros(3, self.planted + self.absent, dtype=torch.float64)
        for name, nest in self._nests.items():
            frame, places, held = self._frames.get(name), nest.coordinates, nest.canaries
            values = (frame.components(sums[name]) if frame else sums[name]).flatten()[places].cpu()
            kept = keep[name].flatten()[places].cpu() if name in keep else torch.tensor(True)
            match[held] += nest.share * values * kept
            energy[held] += nest.share**2 * kept
            exposed[held] += (values != 0) & ~kept
        return CanaryReading(match, energy, exposed > 0)


@dataclass(frozen=True)
class _Frame:
    """A whitened weight's orthonormal directions, and the gradients that are whitened into them."""

    axis: Axis
    basis: Tensor  # [blocks, size, size], a direction in each column.
    sources: Tensor  # The same shape, a gradient in each row.

    @classmethod
    def of(cls, matrix: Tensor, axis: Axis, is_masked: bool) -> "_Frame":
        """Whitening stretches an eigenvector most, so that best shows a bound applied too early.

        A mask would bend those into each other, so there the directions are the coordinates.
        """
        blocks, size, _ = matrix.shape
        wide = matrix.cpu().double()
        # Past the end of the axis, large values keep the padding's eigenvectors apart, and last.
        is_padding = torch.arange(blocks * size).view(blocks, size) >= axis.width
        wide = wide * ~is_padding[:, None] * ~is_padding[..., None]
        wide = wide + torch.diag_embed(is_padding * wide.abs().sum() * 2)
        plain = torch.eye(size).to(wide).expand_as(wide)
        basis = plain if is_masked else torch.linalg.eigh(wide).eigenvectors
        sources = F.normalize(torch.linalg.solve(wide, basis).mT, dim=2)
        # None is shrunk below its length by the whitening, or it might pass under the bound.
        sources = sources / (sources @ wide).norm(dim=2, keepdim=True).clamp(max=1)
        return cls(axis, basis.to(matrix), sources.to(matrix))

    def gradient_for(self, lines: Tensor) -> Tensor:
        """From components [N, width]."""
        return _multiplied(Axis(self.axis.width, 1), lines, self.sources)

    def components(self, gradient: Tensor) -> Tensor:
        return _multiplied(self.axis, gradient, self.basis)


def _multiplied(axis: Axis, values: Tensor, matrix: Tensor) -> Tensor:
    with exact_arithmetic(values.device), full_precision:
        return axis.multiplied(values, matrix)

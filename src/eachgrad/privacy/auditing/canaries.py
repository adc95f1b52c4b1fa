"""Made-up records whose gradients are far above the bound, each along a direction of its own."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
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
_ITEMS_PER_PERSON = 3


class CanaryReading(NamedTuple):
    """One step's gradient, as each canary sees it. A canary's own is at most 1 in the norm."""

    match: Tensor  # Its product with the canary's clipped gradient.
    energy: Tensor  # The product of that clipped gradient with itself.
    is_exposed: Tensor  # Whether a coordinate that the mask drops, and so has no noise, moved.


@dataclass(frozen=True)
class _ParameterShare:
    """One parameter's part in the canaries."""

    places: Tensor  # [canaries], into the flat parameter. One outside it has no part here.
    size: int
    share: float  # Of the bound, that a canary's part is clipped to.

    def holds(self, places: Tensor) -> Tensor:
        return (places >= 0) & (places < self.size)


class Canaries:
    """The first ``planted`` are in the dataset. The ``absent`` show what noise alone looks like."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        clipper: Clipper,
        records: int,
        generator: np.random.Generator,
    ) -> None:
        self._parameters, self._generator = parameters, generator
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
        self._nests = {
            name: _ParameterShare(
                places.to(parameters[name].device), sizes[name], bounds[name] / clipper.bound
            )
            for group in groups
            for name, places in self._places({name: sizes[name] for name in group})
        }
        self._whitener, self._frames = Whitener(), dict[str, _Frame]()

    def _places(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, Tensor]]:
        """One coordinate for each canary, among these tensors laid end to end."""
        count = self.planted + self.absent
        places = torch.from_numpy(self._generator.choice(sum(sizes.values()), count, replace=False))
        for name, size in sizes.items():
            yield name, places.int() if sum(sizes.values()) < 2**31 else places
            places = places - size

    def records_like(self, records: Records) -> Records:
        """As many records, read in the same way. Each is a number, and the lowest are canaries."""
        numbers = torch.from_numpy(self._generator.permutation(records.size))
        if not isinstance(records, PeopleRecords):
            return replace(records, dataset=numbers, collate_fn=None)
        items = numbers.repeat_interleave(_ITEMS_PER_PERSON)
        return replace(records, dataset=items, collate_fn=None, people=People.of(items, len(items)))

    def follow(self, whitener: Whitener, is_masked: bool) -> None:
        """Choose directions that are still at right angles once they are whitened."""
        if whitener is not self._whitener:
            self._whitener = whitener
            self._frames = {
                name: _Frame.of(matrix, whitener.axes[name], is_masked)
                for name, matrix in whitener.matrices.items()
            }

    def losses(self, numbers: Tensor, strength: float) -> Tensor:
        """Linear in the weights. A record that is no canary has no gradient."""
        is_canary, losses = numbers < self.planted, []
        for name, nest in self._nests.items():
            parameter, frame = self._parameters[name], self._frames.get(name)
            places = nest.places[numbers.clamp(max=self.planted).to(parameter.device)].long()
            acts = nest.holds(places) & is_canary.to(parameter.device)
            places, width = places.clamp(0, nest.size - 1), frame.row_size if frame else 1
            rows = F.embedding(places // width, parameter.reshape(-1, width))
            directions = (strength * acts)[:, None].to(wide_dtype(parameter.dtype))
            if frame:
                directions = frame.gradient_for(directions * F.one_hot(places % width, width))
            losses.append((rows * directions).sum(1).to(numbers.device))
        return torch.stack(losses).sum(0)

    def read(self, sums: Mapping[str, Tensor], keep: Mapping[str, Tensor]) -> CanaryReading:
        """From the released sums, over the bound."""
        match, energy, exposed = torch.zeros(3, self.planted + self.absent, dtype=torch.float64)
        for name, nest in self._nests.items():
            (held,) = nest.holds(nest.places).nonzero(as_tuple=True)
            frame, places, held = self._frames.get(name), nest.places[held], held.cpu()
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

    @property
    def row_size(self) -> int:
        return self.axis.width * self.axis.after

    def gradient_for(self, components: Tensor) -> Tensor:
        return self._times(components, self.sources)

    def components(self, gradient: Tensor) -> Tensor:
        return self._times(gradient, self.basis)

    def _times(self, values: Tensor, matrix: Tensor) -> Tensor:
        with exact_arithmetic(values.device), full_precision:
            return self.axis.multiplied(values, matrix)

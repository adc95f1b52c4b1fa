"""A trial: the user's code on a few chosen records, whose results can be compared."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from eachgrad.errors import EachgradError, NotSeparable
from eachgrad.graph import nodes
from eachgrad.graph.walk import Graph
from eachgrad.kernels.full_precision import full_precision
from eachgrad.privacy import refusals
from eachgrad.privacy.checks.passes import FollowedPass
from eachgrad.privacy.checks.state import Writes
from eachgrad.privacy.checks.steadying import Steadying
from eachgrad.privacy.containers import tensors_in
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.collation import Collated, Record, collated
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import PassLog, TrialDetails
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.flow.shadows import StorageEntry, is_followable
from eachgrad.privacy.flow.trail import Forcing
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.randomness import PythonState, seeded

GROUP = 3  # Records whose gradients' directions are compared.
_SKETCH = 1021  # A prime, so that the rows of a weight do not fold onto each other.
# Absolute errors in float32, for a confident prediction whose loss has cancelled to nearly zero.
_LOSS_FLOOR, _NORM_FLOOR = 2e-6, 2e-4


class Outcome(NamedTuple):
    losses: list[float]
    norms: list[float] | None
    direction: Tensor | None  # A linear sketch of the sum of the gradients, each of norm 1 at most.
    draws: set[int]  # Where Python's generators ended up.
    rounding: float
    log: PassLog
    suspicion: Place | None

    @classmethod
    def of_parts(cls, parts: Sequence["Outcome"]) -> "Outcome":
        """What one batch of all their records should give."""
        norms = [part.norms for part in parts if part.norms is not None]
        directions = [part.direction for part in parts if part.direction is not None]
        return parts[0]._replace(
            losses=[loss for part in parts for loss in part.losses],
            norms=[n for some in norms for n in some] if len(norms) == len(parts) else None,
            direction=torch.stack(directions).sum(0) if len(directions) == len(parts) else None,
            draws=set().union(*(part.draws for part in parts)),
        )

    def row(self, place: int) -> "Outcome":
        norms = None if self.norms is None else [self.norms[place]]
        return self._replace(losses=[self.losses[place]], norms=norms, direction=None)

    def misfits(self, other: "Outcome") -> int:
        """How many of these records have no equal among the other's, within rounding."""
        rounding = max(self.rounding, other.rounding)
        tolerance = max(1e-4, 8 * rounding)
        count = _unmatched(self.losses, other.losses, tolerance, max(_LOSS_FLOOR, rounding))
        count += max(0, _not_finite(self.losses) - _not_finite(other.losses))
        # A rounding error can flip a ReLU, which moves a gradient far more than a loss.
        tolerance = max(1e-2, 4 * tolerance)
        if self.norms is not None and other.norms is not None:
            count = max(count, _unmatched(self.norms, other.norms, tolerance, _NORM_FLOOR))
        if self.direction is not None and other.direction is not None and not count:
            same_records = len(self.losses) == len(other.losses)
            gap = float((self.direction - other.direction).norm())
            count = int(same_records and gap > 4 * tolerance)
        return count


def _not_finite(values: list[float]) -> int:
    return int((~np.isfinite(values)).sum())


def _unmatched(ours: list[float], theirs: list[float], tolerance: float, floor: float) -> int:
    """In any order, since collation may sort. A value near zero is judged by its peers' size."""
    first, second = (np.sort([x for x in values if np.isfinite(x)]) for values in (ours, theirs))
    count = 0
    typical = np.sort(np.abs(first))[(len(first) - 1) // 2] if len(first) else 0
    candidates = iter(second.tolist())
    candidate = next(candidates, np.inf)
    for value in first.tolist():
        slack = tolerance * max(abs(value), typical) + floor
        while candidate < value - slack:
            candidate = next(candidates, np.inf)
        if candidate <= value + slack:
            candidate = next(candidates, np.inf)
        else:
            count += 1
    return count


@dataclass
class Trials:
    """Each trial starts from the real pass's random state, and leaves the model as it was."""

    real: FollowedPass
    model: nn.Module
    parameters: Mapping[str, Tensor]
    records: Records
    processes: Processes
    losses_of: Callable[[Any, int], Tensor]
    widens: bool
    is_forward_only: bool
    pinned: dict[Place, Any] | None = None
    pins_numbers: bool = False
    _first_writes: Writes | None = field(default=None, init=False)

    def run(
        self,
        chosen: Sequence[Record],
        *,
        gradients: bool = True,
        details: bool = False,
        seed: int | None = None,
        jitter: int | None = None,
        forcing: Forcing | None = None,
        alike: bool = False,
    ) -> Outcome:
        """With ``alike``, the chosen are copies of one record, which collate to the same rows."""
        trail, device = self.real.trail, next(iter(self.parameters.values())).device
        steadying = Steadying(self.real.log.draws, trail.here, self.widens)
        steadying.pins_numbers = self.pins_numbers
        steadying.jitter = None if jitter is None else torch.Generator().manual_seed(jitter)
        python = self.real.python_state if seed is None else None
        norms = direction = None
        repeatably = seeded(seed or 0, device, python)
        # cuDNN would round to TF32 at some sizes of batch, and not at others.
        with torch.enable_grad(), repeatably, full_precision, ExitStack() as steadied:
            steadied.enter_context(steadying.on())
            batch, collation_draws = self._collated(chosen, seed)
            if alike:
                _repeat_rows(self._collated(chosen[:1], seed)[0].batch, batch.batch, len(chosen))
            # Not before: collation makes tensors from Python's data.
            steadying.pinned = self.pinned
            followed = FollowedPass(
                trail, self.model, batch, PassLog(details=TrialDetails() if details else None)
            )
            try:
                trail.forcing = forcing
                losses = self._losses(followed, batch.batch, len(chosen))
                draws = hash((collation_draws, PythonState.now().digest()))
                self.processes.raise_anywhere(followed.refusal(losses))
                if details and not self.is_forward_only:
                    self.processes.raise_anywhere(self._mixing_in_backward(followed, losses))
                if not steadying.recomputes:
                    steadied.close()
                if gradients and not self.is_forward_only:
                    norms, direction = self._gradients(losses, len(chosen) <= GROUP)
            finally:
                trail.forcing = None
                writes = followed.close()
        self._compare_writes(writes, comparable=jitter is None and seed is None)
        # An accelerator's kernels, such as attention's, may be coarser than its dtype.
        rounding = max(steadying.rounding, 0 if device.type == "cpu" else 2.0**-14)
        found = losses.tolist(), norms, direction, {draws}, rounding
        return Outcome(*found, followed.log, followed.suspicion)

    def _collated(self, chosen: Sequence[Record], seed: int | None) -> tuple[Collated, int]:
        """The batch, and where it left Python's generators. The model's draws do not follow on."""
        with seeded(seed or 0, python=self.real.notes.python_state if seed is None else None):
            batch = collated(self.records.collate_fn, chosen, self.records.views, thorough=False)
            return batch, PythonState.now().digest()

    def _losses(self, followed: FollowedPass, batch: Any, records: int) -> Tensor:
        try:
            with followed.following():
                return followed.record_losses(self.losses_of, batch)
        except Exception as error:
            if not isinstance(error, EachgradError):
                error.add_note(
                    f"This was a batch of {records}, from eachgrad's independence check. Poisson "
                    "batches come in any size, so the code must work for one record, and for any "
                    "number of them."
                )
            raise

    def _compare_writes(self, writes: Writes, comparable: bool) -> None:
        if comparable and self.pinned is None:
            self._first_writes = self._first_writes or writes
            name = self._first_writes.disagreement(writes)
            self.processes.raise_anywhere(
                None if name is None else refusals.state_leak(self.model, name)
            )

    def _gradients(
        self, losses: Tensor, directed: bool
    ) -> tuple[list[float] | None, Tensor | None]:
        with suppress(NotSeparable):  # The run takes such a batch one record at a time.
            grads = self.processes.per_sample(losses, self.parameters)
            norms = grads.norms()
            if not (directed and norms.isfinite().all()):  # One record's would be lost among many.
                return norms.tolist(), None
            weights = 1 / norms.clamp(min=100 * _NORM_FLOOR)
            sketches = [
                _sketch(self.processes.whole(sums.pop(name)))
                for sums in self.processes.last_sums(grads, weights)
                for name in list(sums)
            ]
            return norms.tolist(), torch.cat(sketches)
        return None, None

    def _mixing_in_backward(self, followed: FollowedPass, losses: Tensor) -> Exception | None:
        """A custom Function's backward is the user's code too, so each runs under the trail."""
        assert followed.log.details is not None
        trail, known = followed.trail, dict(followed.log.details.marks_by_shape)
        if not losses.requires_grad:
            return None
        leaves = self.processes.leaves(self.parameters).values()
        graph = Graph(nodes.edge_of(losses), list(map(nodes.edge_of, leaves)))
        for node in filter(nodes.is_custom, graph.order):
            kind = nodes.function_class(node)
            if kind is None or kind.__module__.startswith(("eachgrad.", "torch.")):
                continue
            grads = [nodes.zeros((node, k)) for k in range(nodes.output_count(node))]
            for grad in grads:
                if (marks := known.get(tuple(grad.shape))) is not None:
                    trail.mark(grad, marks, StorageEntry(followed.batch, is_guess=False))
            with trail.following(followed.batch, PassLog()), torch.no_grad():
                results = nodes.call(node, grads)
            for slot, edge in graph.inputs[node].items():
                result = results[slot]
                is_activation = edge not in graph.weights and graph.shapes[edge] in known
                reading = trail.read(result) if result is not None and is_activation else None
                if reading and not reading.entry.is_guess and mk.any_mixed(reading.marks):
                    return refusals.mixing(self.model, reading.entry.origin)
        return None


def _repeat_rows(single: Any, batch: Any, copies: int) -> None:
    for source, target in zip(tensors_in(single), tensors_in(batch), strict=False):
        dims = [
            dim
            for dim, pair in enumerate(zip(source.shape, target.shape, strict=False))
            if pair[0] != pair[1]
        ]
        # Integers that lie end to end may be offsets.
        if (
            len(dims) == 1
            and is_followable(target)
            and (source.is_floating_point() or source.shape[dims[0]] == 1)
        ):
            target.detach().copy_(torch.cat([source] * copies, dims[0]))


def _sketch(gradient: Tensor) -> Tensor:
    flat = gradient.reshape(-1)
    whole = len(flat) - len(flat) % _SKETCH
    return torch.cat([flat[:whole].view(-1, _SKETCH).sum(0), flat[whole:]]).cpu()

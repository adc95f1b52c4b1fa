"""The independence check: a record's loss and gradient must not depend on its company.

A few records run together, among others, in another order and alone. This is a test, not a proof.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from eachgrad.errors import NotSeparable, SamplesInteract
from eachgrad.gradients import per_sample
from eachgrad.privacy import culprit
from eachgrad.privacy.model_randomness import Draws, random_state, seeded
from eachgrad.privacy.model_state import Snapshot, remedy_for, state_leak

GROUP = 4  # Records whose gradients are compared. The losses of a whole batch are.
_SEED = 0
_MOST_EXCUSED = 2  # One ill-conditioned record, and its halved copy.
# Absolute errors in float32, for a confident prediction whose loss has cancelled to nearly zero.
_LOSS_FLOOR, _NORM_FLOOR = 2e-6, 2e-4

Company = tuple[int, ...]  # A batch, as positions in the list of records.


class Randomness(Enum):
    UNWATCHED = auto()
    FLATTENED = auto()
    LOGGED = auto()


@dataclass(frozen=True)
class Trial:
    """What one batch gave."""

    company: Company
    randomness: Randomness
    losses: list[float]
    norms: list[float] | None
    draws: object  # None, or what must match for two trials to have had the same random numbers.


class Sighting(NamedTuple):
    trial: Trial
    position: int


@dataclass(frozen=True)
class Findings:
    graphs: set[frozenset[str]]  # The signatures of the graphs that were seen.
    evolving: frozenset[str]  # Tensors that the forward pass writes, alike for any data.


class IndependenceCheck:
    """One run of the check. The model and the global random state end as they began."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        losses_of: Callable[[list[Any]], Tensor],
        records: Sequence[Any],
        largest_batch: int,
    ) -> None:
        self._model, self._parameters, self._losses_of = model, parameters, losses_of
        self._records = list(records)
        self._largest_batch = largest_batch
        self._device = next(iter(parameters.values())).device
        # Accelerators may multiply float32 in TensorFloat-32.
        self._rounding = 2.0**-23 if self._device.type == "cpu" else 2.0**-14
        self._start = Snapshot(model)
        self._first_writes: dict[str, Tensor | None] | None = None
        self._evolving: set[str] = set()
        self._excused: set[int] = set()
        self._graphs: set[frozenset[str]] = set()
        self._interaction: str | None = None
        self._sightings: dict[object, Sighting] = {}

    def run(self) -> Findings:
        """Raise ``SamplesInteract``, or return what the trainer needs in order to keep watch."""
        for path, layer in self._model.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                raise state_leak(self._model, f"{path}.weight".lstrip("."))
        real = tuple(range(len(self._records)))
        size = min(GROUP, self._largest_batch)
        group = (real * size)[:size]
        others = (real * 2 * size)[size : 2 * size]

        with culprit.watching(self._model, self._note_precision):
            first = self._try(group, Randomness.UNWATCHED)
        again = self._try(group, Randomness.UNWATCHED)
        repeats = str(first.losses) == str(again.losses)  # As text, NaN equals itself.
        random = first.draws is not None or not repeats
        usual = Randomness.FLATTENED if random else Randomness.UNWATCHED

        halved = self._add_halved(group, usual)
        companies = [group, group, group[:1] + others[1:], group[1:] + group[:1], halved, others]
        companies += [(record,) for record in (*group, halved[0])]
        for company in companies:
            self._compare(self._try(company, usual))
        if size > 1 and repeats:
            # Halved company keeps every shape, so real random numbers fall in the same places.
            for company in (group, group[:1] + halved[1:], halved[:-1] + group[-1:]):
                self._compare(self._try(company, Randomness.LOGGED if random else usual))
        if min(len(real), self._largest_batch) > size:
            whole = real[: self._largest_batch]
            for company in (whole, whole[:0:-1]):
                self._compare(self._try(company, usual, gradients=False))
        if self._interaction is not None:
            raise mixing_in_graph(self._interaction)
        return Findings(self._graphs, frozenset(self._evolving))

    def _add_halved(self, group: Company, randomness: Randomness) -> Company:
        """Add records with halved values, which show up a maximum that real records all share."""
        halved = tuple(range(len(self._records), len(self._records) + len(group)))
        self._records += [tree_map_only(Tensor, _halve, self._records[index]) for index in group]
        try:
            self._try(halved, randomness, gradients=False)
        except SamplesInteract:
            raise
        except Exception:  # The user's code may reject records that it could never meet.
            return group
        return halved

    def _note_precision(self, path: str, outputs: list[Tensor]) -> None:
        steps = [torch.finfo(tensor.dtype).eps for tensor in outputs if tensor.is_floating_point()]
        self._rounding = max([self._rounding, *steps])

    def _try(self, company: Company, randomness: Randomness, gradients: bool = True) -> Trial:
        # Copies, because the user's code may change its batch in place.
        records = [tree_map_only(Tensor, Tensor.clone, self._records[index]) for index in company]
        draws = Draws(self._device, flatten=randomness is Randomness.FLATTENED)
        norms = None
        try:
            # The backward pass is inside too: activation checkpoints run the forward pass again.
            watch = nullcontext() if randomness is Randomness.UNWATCHED else draws
            with seeded(_SEED, self._device), watch:
                before = random_state(self._device)
                losses = self._forward(records)
                after, log = random_state(self._device), tuple(draws.log)
                written = self._start.written()
                if gradients:
                    norms = self._norms(losses)
        finally:
            self._start.restore(self._start.written())
        if self._first_writes is None:
            self._first_writes = written
        self._evolving.update(written)
        leak = self._start.disagreement(self._first_writes, written)
        if leak is not None:
            raise state_leak(self._model, leak)
        drawn = None if after == before else (randomness, after, log)
        return Trial(company, randomness, losses.tolist(), norms, drawn)

    def _forward(self, records: list[Any]) -> Tensor:
        try:
            return self._losses_of(records)
        except Exception as error:
            if len(records) == 1:
                error.add_note(
                    "This was a batch of one record, from eachgrad's independence check. "
                    "Poisson batches come in any size, so batch_losses must work for one."
                )
            raise

    def _norms(self, losses: Tensor) -> list[float] | None:
        try:
            grads = per_sample(losses, self._parameters)
        except NotSeparable:  # The trainer takes such a batch one record at a time.
            return None
        self._graphs.add(grads._operations)
        self._interaction = self._interaction or grads._interaction
        return grads.norms().tolist()

    def _compare(self, trial: Trial) -> None:
        for position, record in enumerate(trial.company):
            key = record if trial.draws is None else (record, position, trial.draws)
            sighting = Sighting(trial, position)
            first = self._sightings.setdefault(key, sighting)
            difference = self._difference(first, sighting)
            if difference is None or record in self._excused:
                continue
            may_excuse = len(self._excused) < _MOST_EXCUSED
            if not (may_excuse and any(map(self._ill_conditioned, (first, sighting)))):
                raise self._refusal(difference, first, sighting)
            self._excused.add(record)

    def _ill_conditioned(self, sighting: Sighting) -> bool:
        """Whether the record's last bits move it as much, as a huge value in a softmax can.

        Then rounding explains the difference, and one such record must not stop the run.
        """
        trial, position = sighting
        gradients = trial.norms is not None
        record = self._records[trial.company[position]]
        company = (*trial.company[:position], len(self._records), *trial.company[position + 1 :])
        repeated = Sighting(self._try(trial.company, trial.randomness, gradients), position)
        if self._difference(sighting, repeated):  # It moves with no nudge at all.
            return False
        for steps in (3, -5):
            self._records.append(tree_map_only(Tensor, partial(_nudge, steps), record))
            nudged = self._try(company, trial.randomness, gradients)
            self._records.pop()
            if self._difference(sighting, Sighting(nudged, position)):
                return True
        return False

    @property
    def _tolerance(self) -> float:
        """The relative change in a loss that rounding can explain."""
        return max(1e-4, 8 * self._rounding)

    def _difference(self, first: Sighting, second: Sighting) -> str | None:
        # A rounding error can flip a ReLU, which moves a gradient far more than a loss.
        loss_limits = self._tolerance, max(_LOSS_FLOOR, self._rounding)
        norm_limits = max(1e-2, 4 * self._tolerance), _NORM_FLOOR
        quantities = [
            ("loss", first.trial.losses, second.trial.losses, loss_limits),
            ("gradient", first.trial.norms, second.trial.norms, norm_limits),
        ]
        for name, ours, theirs, limits in quantities:
            if ours is not None and theirs is not None:
                a, b = ours[first.position], theirs[second.position]
                if _differ(a, b, ours, *limits):
                    return name
        return None

    def _refusal(self, quantity: str, first: Sighting, second: Sighting) -> SamplesInteract:
        if first.trial.company == second.trial.company and first.position == second.position:
            return SamplesInteract(
                f"The same batch gave another {quantity} when it ran again, so the model keeps "
                "state between batches, or draws from a generator of its own, and cannot be "
                "checked. Keep no state, and draw from torch, or in the dataset."
            )
        path = culprit.first_to_differ(self._trace(first), self._trace(second), self._tolerance)
        fault = f"A record's {quantity} changes with the rest of its batch, so clipping cannot "
        fault += "bound what one record does."
        if path is not None:
            layer = dict(self._model.named_modules())[path]
            place = f"layer {path}" if path else "the model's own forward method"
            return SamplesInteract(
                f"{fault} Records meet in {place} ({type(layer).__name__}). {remedy_for(layer)}"
            )
        seen = f" The graph mixes them in {self._interaction}." if self._interaction else ""
        return SamplesInteract(
            f"{fault}{seen} Look in batch_losses and collate_fn for statistics of the batch, its "
            "size, its order or unmasked padding. micro_batch=1 is always independent."
        )

    def _trace(self, sighting: Sighting) -> list[culprit.Call]:
        company, randomness = sighting.trial.company, sighting.trial.randomness
        return culprit.trace(
            self._model,
            lambda: self._try(company, randomness, gradients=False),
            sighting.position,
            len(company),
        )


def mixing_in_graph(operation: str) -> SamplesInteract:
    return SamplesInteract(
        f"The autograd graph mixes records in {operation}, so clipping cannot bound what one "
        "record does. Make that operation treat each record alone, or use micro_batch=1."
    )


def _halve(tensor: Tensor) -> Tensor:
    return tensor / 2 if tensor.is_floating_point() else tensor


def _nudge(steps: int, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    label = (tensor == tensor.round()) & (tensor.abs() < 2**16)  # It may be cast to an integer.
    return tensor.where(label, tensor * (1 + steps * torch.finfo(tensor.dtype).eps))


def _differ(a: float, b: float, peers: list[float], tolerance: float, floor: float) -> bool:
    """Whether rounding cannot explain the gap. A value near zero is judged by its peers' size."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.isfinite(a) != math.isfinite(b)
    typical = statistics.median_low(abs(peer) for peer in peers if math.isfinite(peer))
    return abs(a - b) > tolerance * max(abs(a), typical) + floor

"""A mechanism in motion: draw a batch, add its micro-batches, release. Every route uses this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eachgrad.errors import NotSeparable
from eachgrad.gradients.result import accumulate
from eachgrad.gradients.whitening import Whitener
from eachgrad.privacy import optimizers
from eachgrad.privacy.accounting.ledger import Ledger
from eachgrad.privacy.checks.finiteness import FinitenessWatch
from eachgrad.privacy.checks.passes import FollowedPass, LossProgram
from eachgrad.privacy.checks.policy import Findings, Policy, findings
from eachgrad.privacy.checks.state import ModelState
from eachgrad.privacy.data.batches import Records, Request
from eachgrad.privacy.data.collation import BatchNotes, Collated
from eachgrad.privacy.flow.log import PassLog
from eachgrad.privacy.flow.runner import AT_ONCE, Runner
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.mechanism import Mechanism
from eachgrad.privacy.mechanism.keystream import Key, Purpose, Stream
from eachgrad.privacy.mechanism.noise import PastNoise
from eachgrad.privacy.mechanism.tally import Released
from eachgrad.privacy.partial_gradient import PartialGradient
from eachgrad.privacy.pass_sum import PassSum, Summing
from eachgrad.privacy.processes import Processes, Tensors
from eachgrad.privacy.tracing.passes import TracedPass, begin, running
from eachgrad.privacy.tracing.tracer import Tracer

Forward = Callable[[], Tensor]


@dataclass
class Step:
    """A step that has begun. Nothing in it has been released, so dropping it costs nothing."""

    mechanism: Mechanism
    parameters: Tensors
    keep: Tensors = field(default_factory=dict)
    whitener: Whitener = field(default_factory=Whitener)
    sums: Tensors = field(default_factory=dict)
    # Some layers write state that no data affects, as spectral norm does. The number of passes
    # does depend on the data, so each starts from the same state, which advances at the release.
    model_state: ModelState | None = None
    unfinished: dict[int, PartialGradient] = field(default_factory=dict)  # By person.
    tally: Tensor | None = None


class Run:
    """The mechanism may be replaced between steps. Each step is charged for the one that it had."""

    def __init__(
        self,
        mechanism: Mechanism,
        optimizer: Optimizer,
        records: Records,
        processes: Processes,
        ledger: Ledger,
        seed: int | str | None,
        trail: Trail | None = None,
    ) -> None:
        self.mechanism, self.optimizer, self.records = mechanism, optimizer, records
        self.processes, self.ledger, self.trail = processes, ledger, trail or Trail()
        self.steps_taken = 0  # By the present weights. After a rollback the ledger holds more.
        self.mask: Tensors = {}
        self.whitener = Whitener()
        self.tracer = Tracer(processes)
        self.on_clipped: Callable[[Tensor, Tensor], object] | None = None  # Not private.
        self._policy = Policy(processes.model, records, processes)
        self._finiteness = FinitenessWatch(mechanism.sampler.size, records.unit)
        self.renew_key(seed)

    @property
    def model(self) -> nn.Module:
        return self.processes.model

    @property
    def is_comparison_scheduled(self) -> bool:
        return self._policy.is_scheduled

    def renew_key(self, seed: int | str | None) -> None:
        """Past noise goes with the old key, so what is left of a round of bands is given up."""
        self._key = Key.create(seed, self.processes.random_bytes)
        self._grouping = self.mechanism.sampler.grouping(self._key.stream(Purpose.GROUPS, 0))
        noise, self._prepaid = self.mechanism.noise, 0
        self._past = PastNoise(noise.coefficients) if noise.bands > 1 else None

    @property
    def steps_spent(self) -> int:
        """The ledger counts rounds of bands, and each is charged whole at its first step."""
        return self.ledger.steps * self.mechanism.noise.bands - self._prepaid

    def stream(self, purpose: Purpose, step: int | None = None) -> Stream:
        """Numbered by steps charged, not steps taken, so a rollback never meets the same noise."""
        return self._key.stream(purpose, self.steps_spent if step is None else step)

    def draw(self, stream: Stream, step: int = 0) -> Tensor:
        """The indices of this process's share of a batch."""
        return self.processes.own_records(self.mechanism.sampler.draw(stream, self._grouping, step))

    def requests(self, step: int) -> list[Request]:
        """What this process reads in a step."""
        stream = self.stream(Purpose.BATCH, step)
        return self.records.requests(self.draw(stream, step), stream)

    def parameters(self) -> Tensors:
        """The parameters to train now: users freeze layers and add groups between steps."""
        self.processes.settle()
        self.records.require_size(self.mechanism.sampler.size)
        return optimizers.trained_parameters(self.model, self.optimizer, self.mechanism.clipper)

    def begin(self) -> Step:
        parameters, sparsifier = self.parameters(), self.mechanism.sparsifier
        if sparsifier.final_share and sparsifier.is_due(self.steps_taken):
            self.mask = sparsifier.draw(self.stream(Purpose.MASK), self.steps_taken, parameters)
        self._policy.begin_step()
        keep = {name: mask for name, mask in self.mask.items() if name in parameters}
        return Step(self.mechanism, parameters, keep, self.whitener)

    def follow(self, collated: Collated) -> FollowedPass:
        return FollowedPass(self.trail, self.model, collated, PassLog())

    def add_batch(
        self, step: Step, request: Request, collated: Collated, program: LossProgram
    ) -> None:
        """Run the program on one of a request's micro-batches, and add its clipped gradients."""
        prepared = self._prepared(collated, program)
        traced = begin(self.tracer, self.trail, collated.notes.batch.records)
        self.add(step, _indices(request, collated), *prepared, program, traced)

    def add(
        self,
        step: Step,
        indices: list[int],
        followed: FollowedPass,
        forward: Forward,
        program: LossProgram | None,
        traced: TracedPass | None = None,
    ) -> None:
        """Check a micro-batch whose losses ``forward`` gives, and add its clipped gradients."""
        notes = followed.notes
        try:
            found = self._gradients(step, followed, forward, traced)
        except NotSeparable:  # A NaN cannot be kept from the rest, and must not stop the run.
            if program is None or _is_part(notes):
                raise
            found = None
        if program is not None:
            self._policy.compare_if_due(followed, indices, program, step.parameters)
            for index in indices if found is None else ():
                self._add_alone(step, index, notes, program)
        if found is not None:
            self._take(step, indices, notes, found)

    def _add_alone(self, step: Step, index: int, notes: BatchNotes, program: LossProgram) -> None:
        for collated in self.records.passes(self.records.alone(index, notes)):
            found = self._gradients(step, *self._prepared(collated, program))
            self._take(step, [index], collated.notes, found)

    def _take(self, step: Step, indices: list[int], notes: BatchNotes, found: PassSum) -> None:
        total, losses, norms = found
        if _is_part(notes):
            (member,), part = notes.members, PartialGradient(total, losses)
            if (earlier := step.unfinished.pop(member.person, None)) is not None:
                part.add(earlier)
            if not member.is_last:
                step.unfinished[member.person] = part
                return
            total, losses, norms = part.clipped(step.mechanism.clipper, self.processes.whole)
        self._finiteness.note(indices, norms)
        accumulate(step.sums, total)
        if (tally := step.mechanism.tally).count is not None:
            own = tally.of(losses, norms, step.mechanism.clipper.bound)
            step.tally = own if step.tally is None else step.tally + own
        if self.on_clipped is not None:
            self.on_clipped(losses, norms)

    def rehearse(
        self, step: Step, requests: list[Request], program: LossProgram, always: bool
    ) -> Findings:
        """Check some of these records as a step would, and add nothing."""
        request = self.records.sample(requests)
        collated = max(self.records.passes(request), key=lambda batch: batch.notes.batch.records)
        followed, forward = self._prepared(collated, program)
        with self._leaving_no_writes(step, followed):
            self._losses(followed, forward, AT_ONCE)
        given = followed, _indices(request, collated), program, step.parameters
        return findings(followed, self._policy.compare_if_due(*given, always))

    def _prepared(self, collated: Collated, program: LossProgram) -> tuple[FollowedPass, Forward]:
        followed = self.follow(collated)
        return followed, partial(followed.record_losses, next(program.variants()), collated.batch)

    @contextmanager
    def _leaving_no_writes(self, step: Step, followed: FollowedPass) -> Iterator[None]:
        """After the block, the model is as it was."""
        try:
            yield
        finally:
            step.model_state = followed.close().after

    def _losses(self, followed: FollowedPass, forward: Forward, runner: Runner) -> Tensor:
        """Losses that are each one record's."""
        with torch.enable_grad(), followed.following(runner):
            losses = forward()
        self.processes.raise_anywhere(followed.refusal(losses))
        return losses

    def _gradients(
        self, step: Step, followed: FollowedPass, forward: Forward, traced: TracedPass | None = None
    ) -> PassSum:
        clipper = None if _is_part(followed.notes) else step.mechanism.clipper
        summing = Summing(self.processes, step.parameters, step.whitener, step.keep, clipper)
        with self._leaving_no_writes(step, followed), running(traced) as runner:
            return summing.of(self._losses(followed, forward, runner), traced)

    def release(self, step: Step) -> Released | None:
        """Add noise, charge the step, and only then put the result in ``.grad``."""
        mechanism, released = step.mechanism, None
        if self._past is not None:
            self._past.step = self.steps_spent
        given = step.sums, step.parameters, self.stream(Purpose.NOISE), step.keep
        grads = self.processes.noised(partial(mechanism.noised, past=self._past), *given)
        if mechanism.tally.count is not None:
            own = mechanism.tally.zeros() if step.tally is None else step.tally.cpu()
            totals, stream = self.processes.summed(own), self.stream(Purpose.TALLY)
            released = mechanism.tally.released(totals, stream, mechanism.sampler.expected)
        if not self._prepaid:
            self.ledger.charge(mechanism.event(1))
        self._prepaid = (self._prepaid or mechanism.noise.bands) - 1
        self.steps_taken += 1
        if step.model_state is not None:
            step.model_state.apply()
        optimizers.set_gradients(self.optimizer, step.parameters, grads)
        if released is not None:
            self.mechanism = self.mechanism.adapted(released)
        return released


def _indices(request: Request, collated: Collated) -> list[int]:
    return [member.person for member in collated.notes.members] or request.indices.tolist()


def _is_part(notes: BatchNotes) -> bool:
    return any(member.is_part for member in notes.members)

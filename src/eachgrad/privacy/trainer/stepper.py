"""From the run's draw to a released gradient: reading the batch, and running the user's losses."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from eachgrad.privacy.checks.policy import Findings
from eachgrad.privacy.checks.trials import GROUP
from eachgrad.privacy.data.batches import Batches, Request
from eachgrad.privacy.mechanism.keystream import Purpose
from eachgrad.privacy.mechanism.tally import Released
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.run import Run, Step
from eachgrad.privacy.trainer.batch_losses import BatchLosses


class Stepper:
    """Takes up to ``steps`` steps of a run. A seeded one seeds the user's code too."""

    def __init__(
        self,
        run: Run,
        batch_losses: Callable[[Any], Tensor],
        steps: int,
        *,
        workers: int,
        is_seeded: bool,
    ) -> None:
        self.batches = Batches(run.records, workers)
        self._run, self._batch_losses, self._steps = run, batch_losses, steps
        self._is_repeatable = is_seeded or run.processes.shares_batches

    def release(self) -> Released | None:
        """Charge one step, and leave its private gradient in ``.grad``."""
        step = self._run.begin()
        step.sums = self._run.processes.total(lambda: self._own_sums(step), step.parameters)
        return self._run.release(step)

    def check(self, batch_size: int) -> Findings:
        """Rehearse a step on records chosen for the purpose. Nothing is charged."""
        run, size = self._run, self._run.mechanism.sampler.size
        step = Step(run.mechanism, run.parameters())
        program = self._program(step.parameters)
        count = min(max(batch_size, GROUP), program.most_records, size)
        stream = run.stream(Purpose.CHECK)
        with run.processes.passes(), seeded(stream.seed(), program.device):
            indices = torch.tensor(random.sample(range(size), count))
            return run.rehearse(step, run.records.requests(indices, stream), program, always=True)

    def _own_sums(self, step: Step) -> dict[str, Tensor]:
        run, program = self._run, self._program(step.parameters)
        for parameter in step.parameters.values():
            parameter.grad = None  # Frees its memory for the passes below.
        number, requests = run.steps_spent, self._requests(run.steps_spent)
        # Rehearsing first keeps the comparison's memory apart from the sums'. An empty batch is
        # rehearsed too, or the model's state, such as spectral norm's, would reveal it.
        if run.is_comparison_scheduled or not requests:
            with seeded(run.stream(Purpose.CHECK).seed(), program.device):
                run.rehearse(step, requests, program, always=False)
        seed = self._user_seeds(Purpose.MODEL, number)()
        steps = range(number, self._steps)
        with seeded(seed, program.device):
            for request, batch in self.batches.fetch(
                requests, self._requests, steps, program.device
            ):
                run.add_batch(step, request, batch, program)
        return step.sums

    def _requests(self, number: int) -> list[Request]:
        next_seed = self._user_seeds(Purpose.DATA, number)
        return [request._replace(seed=next_seed()) for request in self._run.requests(number)]

    def _user_seeds(self, purpose: Purpose, number: int) -> Callable[[], int | None]:
        """Seeds for the user's code, where its random numbers must be repeatable."""
        if not self._is_repeatable:
            return lambda: None
        stream = self._run.stream(purpose, number)
        return lambda: self._run.processes.own_seed(stream.seed())

    def _program(self, parameters: Mapping[str, Tensor]) -> BatchLosses:
        device, most = next(iter(parameters.values())).device, self._run.records.most_in_a_pass
        return BatchLosses(self._batch_losses, self._run.processes, device, most)

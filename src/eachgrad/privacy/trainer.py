"""DP-SGD (Abadi et al., 2016) with random sparsification (Zhu and Blaschko, 2023)."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from eachgrad.errors import EachgradError, InvalidArgument, NotSeparable
from eachgrad.gradients import per_sample
from eachgrad.gradients.result import accumulate
from eachgrad.privacy import arguments, dependencies, optimizers
from eachgrad.privacy.batches import Batches, Collate, Records, Request, dataset_size, to_device
from eachgrad.privacy.clipping import Clipping
from eachgrad.privacy.guard import Guard, Watch
from eachgrad.privacy.keystream import Key, Purpose, Stream
from eachgrad.privacy.ledger import Ledger
from eachgrad.privacy.model_randomness import seeded
from eachgrad.privacy.noise import noisy_mean
from eachgrad.privacy.plan import Budget, Plan
from eachgrad.privacy.progress import run_with_bar
from eachgrad.privacy.run_state import RunState
from eachgrad.privacy.team import join

Tensors = dict[str, Tensor]


class PrivateTrainer:
    """Train a model with (ε, δ)-differential privacy for adding or removing one record.

    Each step takes every record with probability ``batch_size / len(dataset)``, and gives the
    optimiser ``(Σ clip(mask × gradient) + mask × noise) / batch_size``, where the noise has
    deviation ``noise_multiplier × max_norm``.

    >>> model = nn.Linear(3, 1)
    >>> trainer = PrivateTrainer(
    ...     model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(100, 3),
    ...     lambda x: model(x).square().sum(1),
    ...     batch_size=10, max_norm=1.0, delta=1e-5, steps=5, noise_multiplier=2.0,
    ... )
    >>> trainer.fit(progress=False)
    >>> round(trainer.epsilon(), 2)
    0.61

    Args:
        model: Any module. It is not wrapped, and its train or eval mode is left alone.
        optimizer: Holds the parameters to train, all of them the model's.
        dataset: Has ``len`` and integer indexing. One item is one record.
        batch_losses: Maps a collated batch, on the model's device, to one loss per row.
        batch_size: The expected number of records in a step, and the divisor.
        max_norm: The bound on a record's gradient. For ``"per_layer"`` clipping it is split
            evenly in squares among the parameters, or is a bound for each parameter's name.
        delta: δ, which should be well below ``1 / len(dataset)``.
        epochs: The length of the run, in expected passes over the data.
        steps: The length of the run, in updates. Give this or ``epochs``.
        epsilon: The ε to calibrate the noise to.
        noise_multiplier: The noise's deviation over ``max_norm``. Give this or ``epsilon``.
        sparsity: The share of coordinates that the last mask drops. The first drops none.
        micro_batch: The most records in one forward pass. It does not change the update.
        scheduler: Stepped after each update.
        seed: Makes the run reproducible, dropout included. ε then holds only while the seed is
            secret and cannot be guessed.
        clipping: ``"flat"``, ``"per_layer"``, or ``"automatic"``, which scales every gradient by
            ``max_norm / (norm + 0.01)``.
        mask_every: Steps between masks. By default, one epoch.
        views: Each record is read this many times, into adjacent rows of the batch. Their losses
            are averaged, and the record is clipped once.
        average: An ``AveragedModel`` of ``model``, updated after each step.
        callback: Called with the trainer after each step.
        non_private_callback: Called with each micro-batch's losses and gradient norms.
            **These are not private**: ε does not cover them, nor any choice based on them.
        collate_fn: Makes a batch from a list of records, as for ``DataLoader``.
        num_workers: Processes that fetch batches ahead of time, as for ``DataLoader``.
        distributed: Once ``torch.distributed`` is initialised, the ranks split each batch, unless
            they share a sharded model. Give a process group to say which, or False for none.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Any,
        batch_losses: Callable[[Any], Tensor],
        *,
        batch_size: int,
        max_norm: float | Mapping[str, float],
        delta: float,
        epochs: float | None = None,
        steps: int | None = None,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        sparsity: float = 0.0,
        micro_batch: int | None = None,
        scheduler: LRScheduler | None = None,
        seed: int | None = None,
        clipping: str = "flat",
        mask_every: int | None = None,
        views: int = 1,
        average: AveragedModel | None = None,
        callback: Callable[["PrivateTrainer"], object] | None = None,
        non_private_callback: Callable[[Tensor, Tensor], object] | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        distributed: "bool | torch.distributed.ProcessGroup" = True,
    ) -> None:
        dependencies.require()
        arguments.instance("model", model, nn.Module)
        arguments.function("batch_losses", batch_losses)
        if average is not None:
            arguments.instance("average", average, AveragedModel)
        arguments.optional_functions(
            callback=callback, non_private_callback=non_private_callback, collate_fn=collate_fn
        )
        optimizers.check_optimizer(optimizer, scheduler)
        self._team = join(model, distributed)
        model = self._team.model
        self._model, self._optimizer, self._batch_losses = model, optimizer, batch_losses
        self._scheduler, self._average = scheduler, average
        self._callback, self._non_private_callback = callback, non_private_callback
        self._micro_batch = arguments.optional_count("micro_batch", micro_batch)
        self._seed = arguments.optional_count("seed", seed, least=0)
        workers = arguments.count("num_workers", num_workers, least=0)
        rule = Clipping.create(clipping, self._team.own_names(max_norm))
        budget = Budget.create(
            dataset_size=dataset_size(dataset),
            batch_size=batch_size,
            delta=delta,
            epochs=epochs,
            steps=steps,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
        )
        self._plan = Plan.create(budget, rule, sparsity, mask_every, views)
        self._records = Records(dataset, collate_fn, self._plan.views)
        self._find_parameters()

        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}
        present: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
        self._team.start((self._plan.settings(), seed, micro_batch), self._records, present)
        ledger = Ledger(self._team.random_bytes(16).hex())
        self._state = RunState(self._plan.settings(), present, ledger)
        self._key = Key.create(self._seed, self._team.random_bytes)
        self._batches = Batches(self._records, workers)
        # A Poisson batch can be larger than batch_size, so even 1 is checked in company.
        largest = min(max(budget.batch_size, 4), self._micro_batch or budget.dataset_size)
        self._guard = Guard(model, self._records, self._record_losses, largest)

    @property
    def noise_multiplier(self) -> float:
        """The noise's deviation over the clipping bound."""
        return self._plan.budget.noise_multiplier

    @property
    def delta(self) -> float:
        """The δ at which ``epsilon`` reports."""
        return self._plan.budget.delta

    @property
    def sample_rate(self) -> float:
        """The probability that a step takes a given record."""
        return self._plan.budget.sample_rate

    @property
    def steps(self) -> int:
        """The planned number of steps."""
        return self._plan.budget.steps

    @property
    def steps_taken(self) -> int:
        """The number of updates behind the present weights."""
        return self._state.steps_taken

    @property
    def steps_left(self) -> int:
        """The steps that the budget still allows. Steps undone by ``load`` stay spent."""
        return max(0, self.steps - self._state.ledger.total)

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the ε spent so far, at the trainer's δ or another."""
        return self._plan.budget.epsilon(self._state.ledger.total, delta)

    def fit(self, *, progress: bool = True) -> None:
        """Take the remaining steps, with a progress bar on standard error if ``progress``."""
        if progress and self._team.is_first:
            run_with_bar(self.step, lambda: self._state.ledger.total, self.steps, self.epsilon)
        while self.steps_left:
            self.step()

    def step(self) -> None:
        """Draw a batch and make one private update.

        An error before the update leaves the weights and ε as they were.
        """
        if not self.steps_left:
            raise EachgradError(
                f"All {self.steps} planned steps are spent, and another would exceed the privacy "
                "budget. Plan more steps or epochs when you build the trainer."
            )
        parameters = self._find_parameters()
        # Numbered by steps charged, not steps taken, so a rollback never meets the same noise.
        number = self._state.ledger.total
        keep = self._draw_mask(parameters, number)
        sums = self._team.total(lambda: self._clipped_sum(parameters, keep, number), parameters)
        self._update(parameters, self._add_noise(sums, parameters, keep, number))

    def check(self) -> None:
        """Run the independence check now. It costs no privacy budget.

        ``step`` runs it when needed, but cannot see every change: call this after altering what
        ``batch_losses`` or ``collate_fn`` does.
        """
        self._guard.check(self._find_parameters(), self._check_seed(self._state.ledger.total))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, whole or not at all. It is as private as the model."""
        with self._team.whole_states(self._state.parts):
            self._state.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint with the same settings. ε never falls."""
        self._team.check_same_checkpoint(path)
        with self._team.whole_states(self._state.parts):
            self._state.load(path, dict(self._model.named_parameters()))
        self._key = Key.create(self._seed, self._team.random_bytes)
        self._batches.stop()

    def _find_parameters(self) -> Tensors:
        """The parameters to train now: users freeze layers and add groups between steps."""
        if len(self._records.dataset) != self._plan.budget.dataset_size:
            raise EachgradError(
                f"The dataset had {self._plan.budget.dataset_size} records and now has "
                f"{len(self._records.dataset)}. Keep it fixed for the whole run."
            )
        held = optimizers.held_parameters(self._model, self._optimizer)
        parameters = optimizers.trainable(held)
        self._plan.clipping.check_names(parameters, held)
        self._device = next(iter(parameters.values())).device
        return parameters

    def _draw_batch(self, number: int) -> Tensor:
        stream = self._key.stream(Purpose.BATCH, number)
        return stream.poisson_sample(self._plan.budget.dataset_size, self.sample_rate)

    def _requests(self, number: int) -> list[Request]:
        indices = self._team.own_records(self._draw_batch(number))
        pieces = indices.split(self._micro_batch or len(indices)) if len(indices) else ()
        stream = self._key.stream(Purpose.DATA, number)
        return [Request(piece, self._user_seed(stream)) for piece in pieces]

    def _user_seed(self, stream: Stream) -> int | None:
        """A seed for the user's code, where its random numbers must be repeatable."""
        if self._seed is None and not self._team.shares_batches:
            return None
        return self._team.own_seed(stream.seed())

    def _draw_mask(self, parameters: Tensors, number: int) -> Tensors:
        """The mask in force, renewed when due. It is empty while nothing is dropped."""
        state = self._state
        if state.steps_taken % self._plan.mask_every == 0:
            dropped = self._plan.dropped_share(state.steps_taken)
            state.mask = {}
            if dropped:
                stream = self._key.stream(Purpose.MASK, number)
                state.mask = {name: stream.mask(p, dropped) for name, p in parameters.items()}
        return {name: keep for name, keep in state.mask.items() if name in parameters}

    def _check_seed(self, number: int) -> int:
        return self._key.stream(Purpose.CHECK, number).seed()

    def _clipped_sum(self, parameters: Tensors, keep: Tensors, number: int) -> Tensors:
        """The sum over this step's batch, without noise. It is empty if the batch is."""
        seed = self._user_seed(self._key.stream(Purpose.MODEL, number))
        sums: Tensors = {}
        with (
            torch.enable_grad(),
            seeded(seed, self._device),
            self._guard.step(parameters, self._check_seed(number)) as watch,
        ):
            for parameter in parameters.values():
                parameter.grad = None  # Frees its memory for the passes below.
            for indices, batch in self._batches.fetch(self._requests, number, self.steps):
                try:
                    accumulate(sums, self._clip(indices, batch, parameters, keep, watch))
                except NotSeparable:
                    # A NaN record cannot be kept from the rest, and must not stop the run.
                    watch.undo()
                    for index in indices.split(1):
                        alone = self._records[Request(index, None)]
                        accumulate(sums, self._clip(index, alone, parameters, keep, watch))
        return sums

    def _clip(
        self, indices: Tensor, batch: Any, parameters: Tensors, keep: Tensors, watch: Watch
    ) -> Tensors:
        """The clipped sum of one micro-batch."""
        losses = self._record_losses(batch, len(indices))
        grads = per_sample(losses, parameters)
        total, norms = self._plan.clipping.sum(grads.masked(keep) if keep else grads)
        losses, graph, interaction = losses.detach(), grads._operations, grads._interaction
        del grads  # Frees the activations, in case the review runs the check.
        watch.review(indices, graph, interaction)
        if self._non_private_callback is not None:
            self._non_private_callback(losses, norms)
        return total

    def _record_losses(self, batch: Any, records: int) -> Tensor:
        losses = self._team.losses(self._batch_losses, to_device(batch, self._device))
        views = self._plan.views
        if not isinstance(losses, Tensor) or losses.shape != (records * views,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise InvalidArgument(
                f"batch_losses must return one loss for each row of the batch, shape "
                f'[{records * views}], but returned {found}. Use reduction="none", and reduce '
                "every dimension but the batch's."
            )
        return losses if views == 1 else losses.view(records, views).mean(1)

    def _add_noise(self, sums: Tensors, parameters: Tensors, keep: Tensors, number: int) -> Tensors:
        add_noise = partial(
            noisy_mean,
            stream=self._key.stream(Purpose.NOISE, number),
            deviation=self.noise_multiplier * self._plan.clipping.bound,
            divisor=self._plan.budget.batch_size,
            keep=keep,
        )
        return self._team.noised(add_noise, sums, parameters)

    def _update(self, parameters: Tensors, grads: Tensors) -> None:
        self._state.ledger.charge()  # Before anything can see the gradients.
        self._state.steps_taken += 1
        optimizers.set_gradients(self._optimizer, parameters, grads)
        optimizers.step(self._optimizer)
        if self._scheduler is not None:
            self._scheduler.step()
        if self._average is not None:
            self._average.update_parameters(self._model)
        if self._callback is not None:
            self._callback(self)

"""``PrivateTrainer``: DP-SGD (Abadi et al., 2016). It builds a run from its options, and loops."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from eachgrad import arguments
from eachgrad.errors import EachgradError
from eachgrad.privacy import dependencies, optimizers
from eachgrad.privacy.accounting.ledger import Ledger
from eachgrad.privacy.checks.policy import Findings
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.collation import Collate
from eachgrad.privacy.data.people import records_of
from eachgrad.privacy.mechanism import (
    Clipper,
    Mechanism,
    Sparsifier,
    Whitening,
)
from eachgrad.privacy.mechanism.budget import Budget, bands_that_fit
from eachgrad.privacy.processes.joining import join
from eachgrad.privacy.report import Report
from eachgrad.privacy.report.history import History, ReportSource
from eachgrad.privacy.run import Run
from eachgrad.privacy.trainer.averages import average_of
from eachgrad.privacy.trainer.checkpoints import TrainerCheckpoint
from eachgrad.privacy.trainer.frozen import FrozenWeights
from eachgrad.privacy.trainer.private_log import PrivateLog, Sink
from eachgrad.privacy.trainer.progress import run_with_bar
from eachgrad.privacy.trainer.public_batches import PublicBatches
from eachgrad.privacy.trainer.stepper import Stepper


class PrivateTrainer:
    """Train a model with (ε, δ)-differential privacy for adding or removing one record.

    Each step takes every record with probability ``batch_size / len(dataset)``, and gives the
    optimiser ``(Σ clip(mask × gradient) + mask × noise) / batch_size``, where the noise has
    deviation ``noise_multiplier × max_norm``. With ``user_ids``, a record is a person.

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
        dataset: Has ``len`` and integer indexing. Without ``user_ids``, one item is one record.
        batch_losses: Maps a collated batch, on the model's device, to one loss per row.
        batch_size: The expected number of records in a step, and the divisor.
        max_norm: The bound on a record's gradient. For ``"per_layer"`` clipping it is split
            evenly in squares among the parameters, or is a bound for each parameter's name.
        delta: δ, which should be well below one over the number of records.
        epochs: The length of the run, in expected passes over the data.
        steps: The length of the run, in updates. Give this or ``epochs``.
        epsilon: The ε to calibrate the noise to.
        noise_multiplier: The noise's deviation over ``max_norm``. Give this or ``epsilon``.
        sparsity: The share of coordinates that the last mask drops. The first drops none.
        micro_batch: The most records in one forward pass, or with ``user_ids`` the most rows. It
            does not change the update.
        scheduler: Stepped after each update.
        seed: Makes the run reproducible, dropout included. ε then holds only while the seed is
            secret and cannot be guessed.
        clipping: ``"flat"``, ``"per_layer"``, ``"automatic"``, which scales every gradient by
            ``max_norm / (norm + 0.01)``, or ``"adaptive"``, where ``max_norm`` is the first bound.
        clip_quantile: The share of records that adaptive clipping aims to leave whole.
        mask_every: Steps between masks. By default, one epoch.
        views: Each record is read this many times, into adjacent rows of the batch. Their losses
            are averaged, and the record is clipped once.
        average: An ``AveragedModel`` or diffusers' ``EMAModel``, updated after each step.
        callback: Called with the trainer after each step.
        non_private_callback: Called with each micro-batch's losses and gradient norms.
            **These are not private**: ε does not cover them, nor any choice based on them.
        collate_fn: Makes a batch from a list of records, as for ``DataLoader``.
        num_workers: Processes that fetch batches ahead of time, as for ``DataLoader``.
        distributed: Once ``torch.distributed`` is initialised, the ranks split each batch, unless
            they share a sharded model. Give a process group to say which, or False for none.
        user_ids: One hashable id for each item. A step then samples people, averages each one's
            items and clips once, so ``batch_size`` and ε count people. An item that is a list of
            dicts or tuples gives a row for each.
        max_per_user: The most items that a step reads of one person, chosen afresh at random.
        compile: Compile each pass, from the model's forward to the clipped sum. A model that is
            under ``torch.compile`` already, whole or in parts, needs no asking.
        whiten: Public or synthetic batches, or a ``Whitening`` of them, by which gradients are
            preconditioned before clipping. **They must not come from the private records.**
        bands: How many steps share their noise, so that it cancels. ``"auto"`` needs ``epsilon``.
        log: A path to append JSON lines to, a function, or True: each step then releases its mean
            loss and the share of records clipped, for 2% more noise on the gradients.
        previous: Reports of earlier runs on the same records, or paths of reports or checkpoints.
            ``epsilon``, given or reported, is then that of all the runs together.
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
        average: Any = None,
        callback: Callable[["PrivateTrainer"], object] | None = None,
        non_private_callback: Callable[[Tensor, Tensor], object] | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        distributed: "bool | torch.distributed.ProcessGroup" = True,
        user_ids: Any = None,
        max_per_user: int | None = None,
        compile: bool = False,
        clip_quantile: float = 0.5,
        whiten: Any = None,
        bands: int | str = 1,
        log: Sink = None,
        previous: ReportSource | Iterable[ReportSource] | None = None,
    ) -> None:
        dependencies.require()
        arguments.instance("model", model, nn.Module)
        arguments.instance("compile", compile, bool)
        arguments.function("batch_losses", batch_losses)
        arguments.optional_functions(
            callback=callback, non_private_callback=non_private_callback, collate_fn=collate_fn
        )
        optimizers.check_optimizer(optimizer, scheduler)
        processes = join(model, distributed)
        self._scheduler, self._callback, self._is_stopping = scheduler, callback, False
        records = records_of(dataset, collate_fn, views, micro_batch, user_ids, max_per_user)
        seed = arguments.optional_count("seed", seed, least=0)
        workers = arguments.count("num_workers", num_workers, least=0)
        clipper = Clipper.create(clipping, processes.own_names(max_norm), clip_quantile)
        trained = optimizers.trained_parameters(processes.model, optimizer, clipper)
        history = History(previous, records.unit, seed)
        if non_private_callback is not None:
            history.caveats.add("raw values")
        self._log = PrivateLog(log, processes.is_first)
        self._budget = budget = Budget.create(
            dataset_size=records.size,
            unit=records.unit,
            batch_size=batch_size,
            delta=delta,
            epochs=epochs,
            steps=steps,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            bands=bands,
            most_bands=bands_that_fit(trained.values(), bands, processes.shards_gradients),
            previous=history.earlier.history,
        )
        if mask_every is None:
            mask_every = math.ceil(budget.dataset_size / budget.batch_size)
        self._first_mechanism = mechanism = Mechanism(
            budget.sampler,
            clipper,
            budget.noise,
            budget.batch_size,
            Sparsifier.create(sparsity, mask_every, budget.steps),
            whiten if whiten is None or isinstance(whiten, Whitening) else Whitening(whiten),
            self._log.is_on,
        )
        self._public = None
        if (whitening := mechanism.whitening) is not None:
            history.caveats.add("whitened")
            self._public = PublicBatches(
                whitening, batch_losses, processes, dataset, budget.batch_size
            )
        self._average = average_of(average, processes.model, optimizer)
        parts = {
            "model": processes.model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "average": self._average,
        }
        self._checkpoint = TrainerCheckpoint(budget, mechanism, records, parts, history)
        same = self._checkpoint.settings, history.earlier.history, mechanism.logs, seed, micro_batch
        processes.start(same, records, self._checkpoint.parts)
        self._frozen = FrozenWeights(processes.model, trained.values())
        ledger = Ledger(processes.random_bytes(16).hex())
        self._run = Run(mechanism, optimizer, records, processes, ledger, history.seed)
        self._run.tracer.is_asked_for = compile
        self._run.on_clipped = non_private_callback
        self._stepper = Stepper(
            self._run, batch_losses, budget.steps, workers=workers, is_seeded=seed is not None
        )

    @property
    def noise_multiplier(self) -> float:
        """The noise's deviation over the clipping bound."""
        return self._budget.noise_multiplier

    @property
    def delta(self) -> float:
        """The δ at which ``epsilon`` reports."""
        return self._budget.delta

    @property
    def sample_rate(self) -> float:
        """The probability that a step takes a given record, or person."""
        return self._budget.sample_rate

    @property
    def steps(self) -> int:
        """The planned number of steps."""
        return self._budget.steps

    @property
    def steps_taken(self) -> int:
        """The number of updates behind the present weights."""
        return self._run.steps_taken

    @property
    def steps_left(self) -> int:
        """The steps that the budget still allows. Steps undone by ``load`` stay spent."""
        return max(0, self.steps - self._run.steps_spent)

    @property
    def bands(self) -> int:
        """How many steps share their noise."""
        return self._budget.bands

    @property
    def last_entry(self) -> dict[str, float]:
        """The private log's latest entry. It has no more than the step unless one is released."""
        return dict(self._log.latest)

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the ε spent so far, at the trainer's δ or another."""
        return self.report().epsilon(delta)

    def report(self) -> Report:
        """Return the privacy statement of the steps so far, to print or to save."""
        return self._checkpoint.report(self._run)

    def fit(self, epochs: float | None = None, *, progress: bool = True) -> None:
        """Take the remaining steps, or at most ``epochs`` of them, or those until ``stop``.

        With ``progress``, there is a bar on standard error.
        """
        run = self._run
        end = self.steps if epochs is None else self._budget.after(epochs, run.steps_spent)
        self._is_stopping = False

        def step() -> bool:
            if run.steps_spent >= min(end, self.steps) or self.is_stopping():
                return False
            self.step()
            return True

        if progress and self._run.processes.is_first:
            run_with_bar(
                step, lambda: run.steps_spent, self.steps, self.epsilon, lambda: self.last_entry
            )
        else:
            while step():
                pass

    def stop(self) -> None:
        """End the running ``fit`` after this step, on every rank. Another ``fit`` goes on."""
        self._is_stopping = True

    def is_stopping(self) -> bool:
        """Return whether ``stop`` was called on any rank. Every rank must ask."""
        return self._run.processes.on_any_rank(self._is_stopping)

    def step(self) -> None:
        """Draw a batch and make one private update.

        An error before the update leaves the weights and ε as they were.
        """
        self.backward()
        optimizers.step(self._run.optimizer)
        if self._scheduler is not None:
            self._scheduler.step()
        self.end_step()

    def backward(self) -> None:
        """Draw a batch, charge a step, and put its private gradient in ``.grad``.

        This is for a loop that steps the optimiser and scheduler itself, then calls ``end_step``.
        """
        if not self.steps_left:
            raise EachgradError(
                f"All {self.steps} planned steps are spent, and another would exceed the privacy "
                "budget. Plan more steps or epochs when you build the trainer."
            )
        if self._public is not None:
            self._public.refresh(self._run)
        bound = self._run.mechanism.clipper.bound  # An adaptive one moves at the release.
        released = self._stepper.release()
        self._log.note(self.steps_taken, bound, released)

    def end_step(self) -> None:
        """After an update: renew ``average``, fetch ahead, write ``log`` and call ``callback``."""
        if self._average is not None:
            self._average.update_parameters(self._run.model)
        self._stepper.batches.read_ahead(self.steps)
        self._log.write()
        if self._callback is not None:
            self._callback(self)

    def check(self) -> Findings:
        """Run the independence check now, on a batch of the usual size, and say what it found.

        ``step`` checks by itself, so this is for a report or an early answer. It costs no budget.
        """
        return self._stepper.check(self._budget.batch_size)

    def save(self, path: str | os.PathLike[str], *, frozen: bool = False) -> None:
        """Write a checkpoint, whole or not at all.

        Where most of the model is frozen, those weights are left out, unless ``frozen``.
        """
        self._checkpoint.save(path, self._run, None if frozen else self._frozen)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint with the same settings. ε never falls."""
        self._checkpoint.load(path, self._run, self._frozen)
        self._stepper.batches.stop()
        self._log.forget()

    def state_dict(self) -> dict[str, Any]:
        """Return what ``save`` writes, less the model, the optimiser and the scheduler."""
        return self._checkpoint.own_state(self._run)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from ``state_dict`` or a checkpoint's contents, on every rank. ε never falls."""
        self._checkpoint.load_own_state(state, self._run)
        self._stepper.batches.stop()
        self._log.forget()

    def _twin(self, records: Records, batch_losses: Callable[[Any], Tensor], seed: int) -> Self:
        """For ``backward`` alone: this plan from its start, on other records and another ledger."""
        twin = copy.copy(self)
        twin._run = Run(
            self._first_mechanism, self._run.optimizer, records, self._run.processes, Ledger(), seed
        )
        twin._stepper = Stepper(twin._run, batch_losses, self.steps, workers=0, is_seeded=True)
        twin._log, twin._public = PrivateLog(None, writes=False), None
        twin._run.tracer.is_asked_for = self._run.tracer.is_asked_for
        if self._public is not None:
            self._public.refresh(twin._run)  # Once, since the weights stand still.
        return twin

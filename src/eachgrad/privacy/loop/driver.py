"""A run whose batches go out to the user's loop, and whose steps come when it says so."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from eachgrad import releases
from eachgrad.errors import EachgradError
from eachgrad.privacy import optimizers
from eachgrad.privacy.accounting.ledger import Ledger
from eachgrad.privacy.checks.passes import stored_records
from eachgrad.privacy.checks.state import Snapshot
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.collation import stacked
from eachgrad.privacy.data.transfer import Prefetcher
from eachgrad.privacy.loop import loss_scaling, python_values, source
from eachgrad.privacy.loop.accumulation import StepPattern, StepWindow, divisor_of
from eachgrad.privacy.loop.batch_queue import (
    BatchPiece,
    BatchQueue,
    IssuedBatch,
    UnsteppedBatches,
    skipped,
)
from eachgrad.privacy.loop.feedback import Feedback
from eachgrad.privacy.loop.model_call import ModelCall
from eachgrad.privacy.loop.numbers import Constants
from eachgrad.privacy.loop.recorder import Recorder
from eachgrad.privacy.loop.replay import TapeProgram
from eachgrad.privacy.loop.tape import CallKind, Tape
from eachgrad.privacy.loop.watch import LoopWatch, unpark, unwatched
from eachgrad.privacy.mechanism import Mechanism
from eachgrad.privacy.mechanism.keystream import Purpose
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.randomness import PythonState
from eachgrad.privacy.run import Run, Step

Fetch = Callable[[Iterator[list[int]], torch.device], Prefetcher]


class Loop:
    """``mean`` says whether the user's loss is a mean over the records, or else their sum."""

    def __init__(
        self,
        mechanism: Mechanism,
        processes: Processes,
        optimizer: Optimizer,
        records: Records,
        ledger: Ledger,
        seed: int | None,
        *,
        mean: bool,
        batch_dim: int,
    ) -> None:
        self._watch = LoopWatch()
        processes.splits_by_index = True  # One rank's loop may read its loader more than another's.
        self.run = Run(mechanism, optimizer, records, processes, ledger, seed, self._watch)
        self.recorder = Recorder(processes.model, self._watch, batch_dim, self, self.run.tracer)
        self.recorder.undo.enter_context(processes.bypassing_wrappers())
        self.before_adding: Callable[[], None] = lambda: None  # It may replace the mechanism.
        self._mean = mean
        self._epochs = itertools.count()
        self._unfinished: tuple[object, Step] | None = None  # A batch's draw, and its pieces' sum.
        self._unstepped, self._constants = UnsteppedBatches(), Constants()
        self._rates: list[Any] = []
        self._has_state = False
        self._batches: Prefetcher | None = None
        self._pattern = StepPattern()
        self._window: StepWindow | None = None
        self._has_pieces = self._has_skipped = False
        self._feedback = Feedback(optimizer)

    def zero_grad(self) -> None:
        """Gradients always become None: any tensor there before ``step`` would be a raw one."""
        self.recorder.forget()
        self._clear_gradients()

    def on_zero_grad(self) -> None:
        if self._window is not None and self._window.ends_epoch and self._pattern.accumulates:
            self._window = None
            self._pattern.note_epochs_end(has_stepped=False)
        self._abandon()

    def before_batch(self, issued: IssuedBatch) -> None:
        self._accumulate(issued)

    def before_first_pass(self) -> None:
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        with unwatched():
            optimizers.set_gradients(self.run.optimizer, {}, {})

    def _draw(self, batches: int, most: int | None, first: list[Tensor]) -> Iterator[BatchPiece]:
        stream = self.run.stream(Purpose.BATCH).part(next(self._epochs))
        fresh = (self.run.draw(stream) for _ in itertools.count())
        for batch, indices in enumerate(itertools.islice(itertools.chain(first, fresh), batches)):
            count = max(1, math.ceil(len(indices) / (most or math.inf)))
            for number, piece in enumerate(indices.tensor_split(count), 1):
                yield BatchPiece(
                    piece.tolist(), indices, number == 1, number == count, batch == batches - 1
                )

    def epoch(self, count: int, most: int | None, fetch: Fetch) -> Iterator[Any]:
        """Hand out Poisson batches, in pieces of at most ``most``, and follow each to its step."""
        watch = self._watch
        self.recorder.end_interrupted_calls()
        watch.switch_off()
        watch.queue.drop(*watch.queue.open)
        if self._window is not None and not self._window.ends_epoch:
            self._abandon()
        self._has_skipped = False
        first = self._unstepped.take(watch.queue.has_dropped_training)
        watch.queue = queue = BatchQueue()
        # Workers read ahead of the loop, so each side gets its own view of the draws.
        pieces, ahead = itertools.tee(self._draw(count, most, first))
        device = next(self.run.model.parameters()).device
        batches = fetch((piece.indices for piece in ahead), device)
        try:
            for piece in pieces:
                collated, self._batches = next(batches), batches
                tape = Tape(collated.batch, len(piece.indices), device.type, watch.on_freed)
                queue.open.append(IssuedBatch(piece, self.run.follow(collated), tape))
                self._unstepped.note(piece.draw)
                self._has_pieces = most is not None
                watch.is_in_for = source.is_in_for_statement()
                watch.settle(stays_on=True)
                yield collated.batch
                watch.switch_off()
                if watch.queue is not queue:  # The loop's body has read the loader too.
                    watch.queue.drop(*watch.queue.open)
                    watch.queue = queue
                self._has_pieces = most is not None
                self._accumulate(None)
                queue.before_next()
            if not queue.has_stepped:  # It was read for some other purpose, or is read ahead.
                self._unstepped.draws = first
            refusal = stored_records(watch, self.run.model, Snapshot(self.run.model))
            if refusal is not None:
                raise refusal
        except BaseException:
            if queue.has_stepped or any(issued.was_trained_on for issued in queue.open):
                queue.drop(*queue.open)  # The loop was left for good.
            elif not self.run.steps_taken:  # A look at a batch, before training.
                self._unstepped.draws = first
            raise
        finally:
            if watch.queue is queue:
                self._batches = None
                self.recorder.end_interrupted_calls()
                watch.is_in_for = False
                watch.settle(stays_on=False)

    def step(self, update: Callable[[], object], scale: Tensor | None) -> None:
        """Add the piece that backward has reached. After a batch's last, ``update``.

        ``scale`` is what a GradScaler has multiplied the loss by.
        """
        step = self._take(scale, is_step=True)
        if step is not None:
            self._release(step)
            update()
        if self._batches is not None:
            self._batches.prepare()
        self._watch.settle(stays_on=self._watch.is_in_for)

    def _release(self, step: Step) -> None:
        processes = self.run.processes
        step.sums = processes.total(lambda: step.sums, step.parameters)
        processes.require_same(
            (self.run.ledger.steps, step.mechanism),
            "Their noise, bounds or steps so far differ. Load checkpoints and step schedules on "
            "every rank. No rank has made an update or spent any budget.",
        )
        self.run.release(step)

    def _accumulate(self, coming: IssuedBatch | None) -> None:
        """The loop has moved on. If backward has reached a whole batch, that waits for the step."""
        queue = list(self.recorder.reached.values())
        if len(queue) == 1 and queue[0] not in (None, coming) and not self._has_pieces:
            assert queue[0] is not None
            if not queue[0].is_spent:
                self._take(None, is_step=False)

    def _take(self, scale: Tensor | None, is_step: bool) -> Step | None:
        """Add what backward has reached, and return the step if it is complete."""
        reached, self.recorder.reached = self.recorder.reached, {}
        self._watch.switch_off()
        try:
            with self._watch.not_taping():
                self.before_adding()
                return self._add(reached, scale, is_step)
        except Exception as error:
            self._abandon()
            self.run.processes.fail(error, self.run.parameters)
        finally:
            for call in reached:
                call.release()

    def _abandon(self) -> None:
        """Drop the batches that wait for a step. They come again, so this cannot choose others."""
        window, self._window = self._window, None
        if window is not None:
            self._unstepped.put_back(window.draws)
            self._has_skipped = True

    def _add(
        self, reached: dict[ModelCall, IssuedBatch | None], scale: Tensor | None, is_step: bool
    ) -> Step | None:
        run, queue = self.run, self._watch.queue
        raw = [name for name, parameter in run.parameters().items() if parameter.grad is not None]
        self._clear_gradients()  # So that nothing can step on a raw gradient later.
        if self._has_skipped:
            raise skipped()
        if not reached and self._window is not None:
            return self._close(self._window)
        is_empty = bool(queue.open) and not queue.open[0].piece.indices
        if not reached and is_empty and not (self._has_state or self._pattern.accumulates):
            return self._add_piece(None, queue.open[0], scale, is_step)
        if len(reached) != 1:
            raise EachgradError(
                "optimizer.step() needs backward() through the tensors from one call of the model "
                f"itself on each batch, and had {len(reached)}. To split a batch, use "
                "BatchMemoryManager; for several calls on a record, eachgrad.PrivateTrainer."
            )
        if raw:
            raise EachgradError(
                f"The loss reaches {raw[0]} other than through the model's outputs, so that part "
                "cannot be clipped by record. Use the optimiser's weight_decay for a penalty, and "
                "call the model itself, not its layers; or use eachgrad.PrivateTrainer."
            )
        ((call, issued),) = reached.items()
        if issued is not None and not issued.is_spent:
            return self._add_piece(call, issued, scale, is_step)
        if run.mechanism.noise.multiplier or self._window is not None:
            raise EachgradError(
                "This step has no fresh batch, so ε would not hold. Take each step's batch from "
                "the data loader that make_private returned, give it to the model through torch's "
                "functions alone, and use it once."
            )
        # Without noise there is no guarantee to break, so any batch will do for debugging.
        call.unscale(scale, 1)
        step, rows = run.begin(), call.rows()
        forward = partial(call.losses, rows, self._mean, step.parameters)
        run.add(step, list(range(rows)), run.follow(stacked([], 1, 1)), forward, None)
        return step

    def _add_piece(
        self, call: ModelCall | None, issued: IssuedBatch, scale: Tensor | None, is_step: bool
    ) -> Step | None:
        queue, piece = self._watch.queue, issued.piece
        unpark(issued.tape.live_tensors())
        queue.check_turn(issued)
        issued.was_trained_on = True
        step, divisor = self._step_of(piece), 1
        if not self._has_pieces and (self._window or self._pattern.accumulates or not is_step):
            scale = loss_scaling.scale_on(issued.tape, is_expected=scale is not None)
            divisor = divisor_of(issued.tape) if self._mean else 1
        self._add_gradients(step, call, issued, scale, divisor)
        queue.use(issued)
        if not piece.is_last:
            self._unfinished = piece.draw, step
            return None
        window = self._window = self._window or StepWindow(step, divisor)
        self._pattern.add(window, piece, divisor)
        self._unstepped.settle(piece.draw)
        if is_step:
            return self._close(window)
        self._pattern.check_wait(window)
        return None

    def _close(self, window: StepWindow) -> Step:
        if not self._has_pieces:
            self._pattern.check_step(window)
        window.step.mechanism, self._window = window.mechanism(), None
        return window.step

    def _step_of(self, piece: BatchPiece) -> Step:
        run = self.run
        unfinished, self._unfinished = self._unfinished, None
        rates, self._rates = (
            self._rates,
            [float(g.get("lr") or 0) for g in run.optimizer.param_groups],
        )
        if piece.is_first:
            return run.begin() if self._window is None else self._window.step
        if unfinished is None or unfinished[0] is not piece.draw:
            raise skipped()
        if rates != self._rates or run.mechanism != unfinished[1].mechanism:
            raise EachgradError(
                "The learning rate, the noise or the bound changed between the pieces of one "
                "batch. A schedule that counts pieces reveals the batches' sizes. Step it once an "
                "epoch, or from optimizer.attach_step_hook, which runs once a batch."
            )
        return unfinished[1]

    def _add_gradients(
        self,
        step: Step,
        call: ModelCall | None,
        issued: IssuedBatch,
        scale: Tensor | None,
        divisor: int,
    ) -> None:
        indices, followed = issued.piece.indices, issued.followed
        numbers = python_values.with_free_numbers(issued.tape)
        if call is None or not indices:
            step.model_state = followed.close().after
        else:
            if releases.HIDES_BACKWARD and not issued.tape.leading_to(CallKind.BACKWARD):
                raise releases.hidden_backward()
            if scale is not None:
                loss_scaling.check_loss_is_wide(issued.tape)
            refusal = python_values.refusal(issued.tape, numbers, self._watch.is_untraced)
            followed.notes.refusal = followed.notes.refusal or refusal
            self._watch.note_reads(e for taped in issued.tape.calls for e in taped.escapes)
            self._constants.note(issued.tape)
            call.unscale(scale, divisor)
            forward = partial(call.losses, len(indices), self._mean, step.parameters)
            program = self._program(issued, step, scale, divisor)
            self.run.add(step, indices, followed, forward, program, call.traced)
        self._feedback.check(issued.tape, numbers, self._watch, scale, self.run.mechanism)
        self._has_state = bool(step.model_state)

    def _program(
        self, issued: IssuedBatch, step: Step, scale: Tensor | None, divisor: int
    ) -> TapeProgram:
        def losses(call: ModelCall, records: int) -> Tensor:
            call.unscale(scale, divisor)
            return call.losses(records, self._mean, step.parameters, telling=True)

        reduction = "mean" if self._mean else "sum"
        description = (
            f"the model and the loop, whose loss must be a {reduction} over the records, as "
            f"loss_reduction={reduction!r} says"
        )
        states = issued.followed.python_state, PythonState.now()
        return TapeProgram(
            issued.tape,
            self._watch,
            self._constants,
            self.recorder.replaying,
            losses,
            description,
            has_noise=step.mechanism.noise.multiplier > 0,
            has_drawn=lambda: len({state.digest() for state in states}) > 1,
        )

"""A run whose batches go out to the user's loop, and whose steps come when it says so."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from eachgrad.errors import EachgradError
from eachgrad.privacy import optimizers
from eachgrad.privacy.batches import Records
from eachgrad.privacy.checks.collation import Collated, stacked
from eachgrad.privacy.ledger import Ledger
from eachgrad.privacy.loop import source
from eachgrad.privacy.loop.model_call import ModelCall
from eachgrad.privacy.loop.recorder import Recorder
from eachgrad.privacy.loop.replay import TapeProgram
from eachgrad.privacy.loop.tape import Tape
from eachgrad.privacy.loop.tickets import Piece, Ticket, Tickets
from eachgrad.privacy.loop.watch import Watch, unpark, unwatched
from eachgrad.privacy.mechanism import Mechanism
from eachgrad.privacy.mechanism.keystream import Purpose
from eachgrad.privacy.run import Run, Step
from eachgrad.privacy.team import Team

Fetch = Callable[[Iterator[list[int]]], Iterator[Collated]]


class Loop:
    """``mean`` says whether the user's loss is a mean over the records, or else their sum."""

    def __init__(
        self,
        mechanism: Mechanism,
        model: nn.Module,
        optimizer: Optimizer,
        records: Records,
        ledger: Ledger,
        seed: int | None,
        *,
        mean: bool,
        batch_dim: int,
    ) -> None:
        self._watch = Watch()
        self.run = Run(mechanism, optimizer, records, Team(model), ledger, seed, self._watch)
        self.recorder = Recorder(model, self._watch, batch_dim, self._clear_gradients)
        self._mean = mean
        self._epochs = itertools.count()
        self._unfinished: tuple[object, Step] | None = None  # A batch's draw, and its pieces' sum.
        self._has_state = False

    def zero_grad(self) -> None:
        """Gradients always become None: any tensor there before ``step`` would be a raw one."""
        self.recorder.forget()
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        with unwatched():
            optimizers.set_gradients(self.run.optimizer, {}, {})

    def draw(self, batches: int, most: int | None) -> Iterator[Piece]:
        """An epoch of Poisson batches, each cut into pieces of at most ``most`` records."""
        stream = self.run.stream(Purpose.BATCH).part(next(self._epochs))
        for _ in range(batches):
            indices, draw = self.run.draw(stream), object()
            count = max(1, math.ceil(len(indices) / (most or math.inf)))
            for number, piece in enumerate(indices.tensor_split(count), 1):
                yield Piece(piece.tolist(), draw, is_last=number == count)

    def epoch(self, pieces: Iterator[Piece], fetch: Fetch) -> Iterator[Any]:
        """Hand out each piece's batch, and follow the user's code from there to its step."""
        watch = self._watch
        self.recorder.end_interrupted_calls()
        watch.switch_off()
        watch.tickets.drop(*watch.tickets.open)
        watch.tickets = tickets = Tickets()
        # Workers read ahead of the loop, so each side gets its own view of the draws.
        pieces, ahead = itertools.tee(pieces)
        batches = fetch(piece.indices for piece in ahead)
        device = next(self.run.model.parameters()).device.type
        try:
            for piece in pieces:
                collated = next(batches)
                tape = Tape(collated.batch, len(piece.indices), device, watch.on_freed)
                tickets.open.append(Ticket(piece, self.run.follow(collated), tape))
                watch.is_in_for = source.is_in_for_statement()
                watch.settle(stays_on=True)
                yield collated.batch
                watch.switch_off()
                if watch.tickets is not tickets:
                    raise EachgradError(
                        "Another iterator of this data loader has started since. Use one at a time."
                    )
                tickets.before_next()
        except BaseException:
            if tickets.has_stepped or any(ticket.was_trained_on for ticket in tickets.open):
                tickets.drop(*tickets.open)  # The loop was left for good.
            raise
        finally:
            if watch.tickets is tickets:
                self.recorder.end_interrupted_calls()
                watch.is_in_for = False
                watch.settle(stays_on=False)

    def step(self, update: Callable[[], object]) -> None:
        """Add the piece that backward has reached. After a batch's last, ``update``."""
        reached, self.recorder.reached = self.recorder.reached, {}
        self._watch.switch_off()
        try:
            with self._watch.not_taping():
                is_released = self._add(reached)
        finally:
            for call in reached:
                call.release()
        if is_released:
            update()
        self._watch.settle(stays_on=self._watch.is_in_for)

    def _add(self, reached: dict[ModelCall, Ticket | None]) -> bool:
        run, tickets = self.run, self._watch.tickets
        raw = [name for name, parameter in run.parameters().items() if parameter.grad is not None]
        self._clear_gradients()  # So that nothing can step on a raw gradient later.
        if (
            not reached
            and tickets.open
            and not tickets.open[0].piece.indices
            and not self._has_state
        ):
            return self._add_piece(None, tickets.open[0])
        if len(reached) != 1:
            raise EachgradError(
                "optimizer.step() needs backward() through the tensors from one call of the model "
                f"itself, and had {len(reached)}. To accumulate gradients, use BatchMemoryManager; "
                "for several calls on a record, eachgrad.PrivateTrainer."
            )
        if raw:
            raise EachgradError(
                f"The loss reaches {raw[0]} other than through the model's outputs, so that part "
                "cannot be clipped by record. Use the optimiser's weight_decay for a penalty, and "
                "call the model itself, not its layers; or use eachgrad.PrivateTrainer."
            )
        ((call, ticket),) = reached.items()
        if ticket is not None and not ticket.is_spent:
            return self._add_piece(call, ticket)
        if run.mechanism.noise.multiplier:
            raise EachgradError(
                "This step has no fresh batch, so ε would not hold. Take each step's batch from "
                "the data loader that make_private returned, and use it once."
            )
        # Without noise there is no guarantee to break, so any batch will do for debugging.
        step, rows = run.begin(), call.rows()
        forward = partial(call.losses, rows, self._mean, step.parameters)
        run.add(step, list(range(rows)), run.follow(stacked([], 1, 1)), forward, None)
        run.release(step)
        return True

    def _add_piece(self, call: ModelCall | None, ticket: Ticket) -> bool:
        run, tickets, piece, followed = self.run, self._watch.tickets, ticket.piece, ticket.followed
        unpark(ticket.tape.live_tensors())
        tickets.check_turn(ticket)
        ticket.was_trained_on = True
        unfinished, self._unfinished = self._unfinished, None
        step = unfinished[1] if unfinished and unfinished[0] is piece.draw else run.begin()
        if call is None or not piece.indices:
            step.model_state = followed.close().after
        else:
            followed.notes.refusal = followed.notes.refusal or ticket.tape.refusal(
                self._watch.is_untraced
            )
            forward = partial(call.losses, len(piece.indices), self._mean, step.parameters)
            run.add(step, piece.indices, followed, forward, self._program(ticket, step))
        self._has_state = bool(step.model_state)
        tickets.use(ticket)
        if piece.is_last:
            run.release(step)
        else:
            self._unfinished = piece.draw, step
        return piece.is_last

    def _program(self, ticket: Ticket, step: Step) -> TapeProgram:
        def losses(call: ModelCall, records: int) -> torch.Tensor:
            return call.losses(records, self._mean, step.parameters, telling=True)

        reduction = "mean" if self._mean else "sum"
        description = (
            f"the model and the loop, whose loss must be a {reduction} over the records, as "
            f"loss_reduction={reduction!r} says"
        )
        has_noise = step.mechanism.noise.multiplier > 0
        return TapeProgram(
            ticket.tape, self._watch, self.recorder.replaying, losses, description, has_noise
        )

"""The batches that a loop has been handed. ε holds only if each gets exactly one step."""

from dataclasses import dataclass

from eachgrad.errors import EachgradError
from eachgrad.privacy.checks.passes import FollowedPass
from eachgrad.privacy.loop.tape import Tape


@dataclass(frozen=True)
class Piece:
    """A Poisson batch, or a part of one that fits in memory."""

    indices: list[int]
    draw: object  # The same object for all the pieces of one batch.
    is_last: bool


@dataclass(eq=False)
class Ticket:
    """The right to one ``optimizer.step()``."""

    piece: Piece
    followed: FollowedPass
    tape: Tape
    was_trained_on: bool = False  # Whether the model has run on it, as it does before a step.
    was_evaluated: bool = False

    @property
    def is_spent(self) -> bool:
        return self.followed.batch.is_finished


class Tickets:
    """The open tickets of one epoch, oldest first. A loop may read ahead, but may skip none."""

    def __init__(self) -> None:
        self.open: list[Ticket] = []
        self.has_stepped = False
        self._is_in_step = False  # Whether the loop steps on each batch before it takes the next.
        self._has_passed_over = False

    def before_next(self) -> None:
        """The loop asks for another batch, or has found that there is none."""
        if any(ticket.was_trained_on or self._is_in_step for ticket in self.open):
            raise _skipped()
        for ticket in [ticket for ticket in self.open if ticket.was_evaluated]:
            self._has_passed_over = True
            self.drop(ticket)

    def check_turn(self, ticket: Ticket) -> None:
        if self._has_passed_over or ticket is not self.open[0]:
            raise _skipped()

    def use(self, ticket: Ticket) -> None:
        self._is_in_step = len(self.open) == 1
        self.has_stepped = True
        self.drop(ticket)

    def drop(self, *tickets: Ticket) -> None:
        for ticket in tickets:
            ticket.followed.batch.is_finished = True
            self.open.remove(ticket)


def _skipped() -> EachgradError:
    return EachgradError(
        "The loop left a batch without optimizer.step(). Whether a step happens must not follow "
        "the data, or ε would not hold. Step on every batch, in order: an empty one and a NaN loss "
        "need no skipping. To accumulate gradients, use BatchMemoryManager; to evaluate, "
        "torch.no_grad()."
    )

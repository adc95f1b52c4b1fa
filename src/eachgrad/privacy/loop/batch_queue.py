"""The batches that a loop has been handed. ε holds only if each is in exactly one step."""

from dataclasses import dataclass

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy.checks.passes import FollowedPass
from eachgrad.privacy.loop.tape import Tape

_PATIENCE = 300  # Looks at one batch, or three passes of the model, without a step.


@dataclass(frozen=True)
class BatchPiece:
    """A Poisson batch, or a part of one that fits in memory."""

    indices: list[int]
    draw: Tensor  # The whole batch's indices: one object for all its pieces.
    is_first: bool
    is_last: bool
    ends_epoch: bool


@dataclass(eq=False)
class IssuedBatch:
    """A batch that the loop has been handed. It may be part of one ``optimizer.step()``."""

    piece: BatchPiece
    followed: FollowedPass
    tape: Tape
    was_trained_on: bool = False  # Whether the model has run on it, as it does before a step.
    was_evaluated: bool = False

    @property
    def is_spent(self) -> bool:
        return self.followed.batch.is_finished


class BatchQueue:
    """One epoch's unused batches, oldest first. A loop may read ahead, but may skip none."""

    def __init__(self) -> None:
        self.open: list[IssuedBatch] = []
        self.has_stepped = False
        self.has_dropped_training = False
        self._is_in_step = False  # Whether the loop steps on each batch before it takes the next.
        self._has_passed_over = self._has_read_ahead = False

    def before_next(self) -> None:
        """The loop asks for another batch, or has found that there is none."""
        if any(issued.was_trained_on or self._is_in_step for issued in self.open):
            raise skipped()
        for issued in [issued for issued in self.open if issued.was_evaluated]:
            self._has_passed_over = True
            self.drop(issued)

    def check_turn(self, issued: IssuedBatch) -> None:
        if self._has_passed_over or issued is not self.open[0]:
            raise skipped()

    def use(self, issued: IssuedBatch) -> None:
        self._has_read_ahead |= len(self.open) > 1
        self._is_in_step = not self._has_read_ahead
        self.has_stepped = True
        self.drop(issued)

    def drop(self, *queue: IssuedBatch) -> None:
        for issued in queue:
            self.has_dropped_training |= issued.was_trained_on and not issued.is_spent
            issued.followed.batch.is_finished = True
            self.open.remove(issued)


class UnsteppedBatches:
    """Batches that were handed out, and left without their step when the loop broke off.

    They come first in the next epoch, so that leaving a batch cannot choose another.
    """

    def __init__(self) -> None:
        self.draws: list[Tensor] = []
        self._patience = _PATIENCE

    def note(self, draw: Tensor) -> None:
        if not any(draw is other for other in self.draws):
            self.draws.append(draw)

    def put_back(self, draws: list[Tensor]) -> None:
        self.draws = [*draws, *self.draws]

    def settle(self, draw: Tensor) -> None:
        self.draws = [other for other in self.draws if other is not draw]
        self._patience = _PATIENCE

    def take(self, was_trained_on: bool) -> list[Tensor]:
        self._patience -= (_PATIENCE // 3 if was_trained_on else 1) * bool(self.draws)
        if self._patience <= 0:  # It would leave the same batch for ever.
            self._patience = _PATIENCE
            raise skipped()
        return list(self.draws)


def skipped() -> EachgradError:
    return EachgradError(
        "The loop left a batch without optimizer.step(). Whether a step happens must not follow "
        "the data, or ε would not hold. Step on every batch, in order: an empty one and a NaN loss "
        "need no skipping. To accumulate gradients, call backward() on every batch, and step and "
        "zero_grad() after every k-th; with BatchMemoryManager, after every piece. To evaluate, "
        "use torch.no_grad()."
    )

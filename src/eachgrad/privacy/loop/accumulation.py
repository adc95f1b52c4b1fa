"""Several of the loader's batches in one step.

They are drawn independently, so a record may be in several, and then counts in each. So each batch
is charged as a step of its own, and the sum gets the noise of them all. When the loop steps must
not follow the data: its first step fixes the number of batches in every later one.
"""

import math
import re
from dataclasses import dataclass, field, replace

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.loop.batch_queue import BatchPiece, skipped
from eachgrad.privacy.loop.tape import CallKind, Ref, Tape, TapedCall
from eachgrad.privacy.mechanism import Mechanism
from eachgrad.privacy.run import Step

_DIVIDES, _MULTIPLIES = re.compile(r"_*i?(true_?)?div(ide)?_*"), re.compile(r"_*[ir]?mul(tiply)?_*")


@dataclass(frozen=True, kw_only=True)
class _AccumulatedMechanism(Mechanism):
    """The sum of ``batches`` releases of ``single``, drawn at once."""

    single: Mechanism
    batches: int

    def event(self, steps: int) -> Phase:
        return self.single.event(steps * self.batches)


@dataclass
class StepWindow:
    """The batches that share a step."""

    step: Step
    divisor: int  # The k of ``loss / k``. Gradients are clipped without it.
    draws: list[Tensor] = field(default_factory=list)
    in_this_epoch: int = 0
    ends_epoch: bool = False

    def mechanism(self) -> Mechanism:
        single, batches = self.step.mechanism, len(self.draws)
        if batches == self.divisor == 1:
            return single
        root, clipper = math.sqrt(batches), single.clipper
        if clipper.adaptation is not None and single.tally.count is not None:
            adaptation = replace(clipper.adaptation, deviation=single.tally.count * root)
            clipper = replace(clipper, adaptation=adaptation)
        return _AccumulatedMechanism(
            replace(single.sampler, size=single.sampler.size * batches),  # For the count's divisor.
            clipper,
            replace(single.noise, multiplier=single.noise.multiplier * root),
            single.divisor * self.divisor,
            single=single,
            batches=batches,
        )


class StepPattern:
    """How many batches a loop takes for each step, and what it does with an epoch's last ones."""

    def __init__(self) -> None:
        self.every: int | None = None
        self._steps_at_epochs_end: bool | None = None

    @property
    def accumulates(self) -> bool:
        return (self.every or 1) > 1

    def add(self, window: StepWindow, piece: BatchPiece, divisor: int) -> None:
        if divisor != window.divisor:
            raise _wrong_divisor(f"{window.divisor} and then by {divisor}")
        if window.ends_epoch:
            self.note_epochs_end(has_stepped=False)
            window.in_this_epoch = 0
        window.draws.append(piece.draw)
        window.in_this_epoch += 1
        window.ends_epoch = piece.ends_epoch

    def check_wait(self, window: StepWindow) -> None:
        """The loop goes on without a step. After an epoch's last batch, one may yet come."""
        if self.every is None:
            is_late = window.ends_epoch and len(window.draws) == window.divisor == 1
        else:
            is_late = window.in_this_epoch >= self.every + (window.ends_epoch and self.accumulates)
        if is_late:
            raise skipped()

    def check_step(self, window: StepWindow) -> None:
        batches = len(window.draws)
        every = self.every or (max(batches, window.divisor) if window.ends_epoch else batches)
        if window.divisor not in (1, every, batches):
            raise _wrong_divisor(f"{window.divisor} in a step of {batches} batches")
        if every not in (batches, window.in_this_epoch):
            if not window.ends_epoch:
                raise skipped()
            self.note_epochs_end(has_stepped=True)
        self.every = every

    def note_epochs_end(self, has_stepped: bool) -> None:
        if self._steps_at_epochs_end not in (None, has_stepped):
            raise skipped()
        self._steps_at_epochs_end = has_stepped


def divisor_of(tape: Tape) -> int:
    """The whole number by which the loop divided its loss, last of all. Otherwise 1."""
    makers = {ref: call for call in tape.calls for ref in call.results if ref is not None}
    backwards = (call for call in tape.calls if call.kind is CallKind.BACKWARD)
    found = {_divisor(loss, makers) for call in backwards for loss in call.inputs()[:1]}
    return found.pop() if len(found) == 1 else 1


def _divisor(loss: object, makers: dict[Ref, TapedCall]) -> int:
    call = makers.get(loss) if isinstance(loss, Ref) and loss.is_loss else None
    if call is None or len(call.arguments[0]) != 2:
        return 1
    before, number = call.arguments[0]
    if call.scaler is not None or (type(number) in (int, float) and number == 1):
        return _divisor(before, makers)
    if type(number) not in (int, float) or not 0 < number < math.inf:
        return 1
    if _MULTIPLIES.fullmatch(call.name):
        number = 1 / number
    elif not _DIVIDES.fullmatch(call.name):
        return 1
    return round(number) if math.isclose(number, round(number)) else 1


def _wrong_divisor(found: str) -> EachgradError:
    return EachgradError(
        f"The loop accumulates gradients, and divides its loss by {found}. Compute each batch's "
        "mean loss, and divide that last of all by the number of batches in a step, as in "
        "(loss / k).backward(). Nothing has been released."
    )

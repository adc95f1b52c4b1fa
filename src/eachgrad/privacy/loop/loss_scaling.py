"""Float16 gradients that neither underflow nor overflow, whatever the rest of the batch holds.

A ``GradScaler`` would skip a step and lower its scale when any record overflows, which reveals that
record. Here it has nothing to do: the loop sees the model's outputs in float32, and the engine
scales each record's loss by itself from there. So the scale is divided out, and held still.
"""

from itertools import islice
from types import FrameType

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.privacy.flow.places import frames, quoted
from eachgrad.privacy.loop.tape import CallKind, Tape

_NEAR = 12  # Frames between a torch function's caller and the watch.


def scaler_of(caller: FrameType) -> GradScaler | None:
    """The ``GradScaler`` whose method is running in this frame, if one is.

    torch hands an optimiser no scale after ``unscale_``. So the optimiser notes who asks for its
    parameters, as ``unscale_`` and ``step`` both do.
    """
    is_scalers = caller.f_code.co_filename == GradScaler.unscale_.__code__.co_filename
    return caller.f_locals.get("self") if is_scalers else None


def calling_scaler() -> GradScaler | None:
    """The one that has called the torch function which a mode is now shown."""
    return next(filter(None, map(scaler_of, islice(frames(), _NEAR))), None)


def scale_on(tape: Tape, is_expected: bool) -> Tensor | None:
    """What a ``GradScaler`` has multiplied the loss by, for a batch that has no step of its own."""
    scaler = next(filter(None, (call.scaler for call in tape.leading_to(CallKind.BACKWARD))), None)
    if scaler is None and is_expected:
        raise EachgradError(
            "A GradScaler takes this step, but eachgrad did not see it scale the loss, so the "
            "accumulated gradients cannot be unscaled. Write scaler.scale(loss / k).backward()."
        )
    return None if scaler is None else internals.scaler_state(scaler, "scale")[0]


def taken_over(scaler: GradScaler, optimizer: Optimizer) -> Tensor:
    """Tell the scaler that this step does not overflow, and return its scale."""
    scale, steps_without_overflow = internals.scaler_state(scaler, "step")
    steps_without_overflow.fill_(-1)  # It would grow for ever, and count a batch's pieces.
    internals.set_overflow(scaler, optimizer, torch.zeros_like(scale))
    return scale


def check_loss_is_wide(tape: Tape) -> None:
    """A scaled gradient would overflow in float16, and sooner in a smaller batch."""
    for call in tape.leading_to(CallKind.BACKWARD):
        if any(ref is not None and ref.has_float16_gradient for ref in call.results):
            raise EachgradError(
                f"The loop computes in float16 at {quoted(call.line)}, where a GradScaler's factor "
                "could overflow and erase records. Compute the loss from the model's outputs "
                "outside autocast, move that line into the model, or use bfloat16."
            )

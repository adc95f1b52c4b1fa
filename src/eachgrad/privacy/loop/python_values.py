"""The loop's own Python cannot be run again, so no value that it read may reach the loss."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from eachgrad.errors import SamplesInteract
from eachgrad.privacy.containers import leaves
from eachgrad.privacy.flow.log import Escape
from eachgrad.privacy.flow.places import SourceLine, quoted
from eachgrad.privacy.loop import source
from eachgrad.privacy.loop.tape import CallKind, Tape, TapedCall, numbers_in


def with_free_numbers(tape: Tape) -> dict[TapedCall, set[Any]]:
    """The calls on the way to the loss that take numbers which the source does not spell out."""
    sizes = {tape.records, *(n for call in tape.calls for n in numbers_in(call.sizes))}
    needed = tape.leading_to(CallKind.BACKWARD)
    return {call: free for call in needed if (free := _free_numbers(call, sizes))}


def refusal(
    tape: Tape,
    with_numbers: dict[TapedCall, set[Any]],
    is_untraced: Callable[[Tensor], bool],
) -> SamplesInteract | None:
    if tape.records < 2:
        return None
    needed = tape.leading_to(CallKind.BACKWARD)
    if with_numbers and (error := _from_the_size(tape, with_numbers)) is not None:
        return error
    used = set(needed)
    has_other_loss = sum(call.kind is CallKind.BACKWARD for call in needed) > 1 or any(
        ref.is_loss for call in tape.calls if call not in used for ref in filter(None, call.results)
    )
    for place, call in enumerate(tape.calls):
        later = (
            [other for other in tape.calls[place + 1 :] if other in used] if call.escapes else []
        )
        later = [other for other in later if has_other_loss or not _only_passes_on(other)]
        for escape in call.escapes if later else ():
            if source.is_assertion(escape.line):
                continue
            line, others = escape.place.line, tensor_lines(tape) - {escape.place.line}
            brings_numbers = any(
                not source.share_a_function(line, c.line) or source.feeds(line, c.line, others)
                for c in later
                if c in with_numbers or (tape.has_unseen_calls and _takes_other_tensors(c))
            )
            brings_arrays = any(_takes_arrays(call, is_untraced) for call in later)
            if brings_numbers or brings_arrays or _may_decide(escape, later):
                return _read_too_early(escape)
    return None


def _free_numbers(call: TapedCall, sizes: set[int]) -> set[Any]:
    """Those that the line computed, or took from a variable."""
    numbers = set(numbers_in(call.arguments)) - sizes - {1} if call.is_direct else set()
    return numbers and numbers - source.literals(call.line)


def tensor_lines(tape: Tape) -> frozenset[SourceLine]:
    """Those whose last call gives tensors."""
    last = {call.line: call.kind for call in tape.calls}
    return frozenset(
        line for line, kind in last.items() if kind in (CallKind.TENSORS, CallKind.MODEL)
    )


def _from_the_size(tape: Tape, with_numbers: dict[TapedCall, set[Any]]) -> SamplesInteract | None:
    stops = tensor_lines(tape)
    lengths = {c.line for c in tape.calls if tape.records in numbers_in(c.sizes)[:1]}
    for call, numbers in with_numbers.items():
        # A replay can follow the multiples of a length, and their inverses.
        if not all(x and (x % tape.records == 0 or 1 / x % tape.records == 0) for x in numbers):
            for line in filter(source.computes_with_a_length, lengths):
                if source.feeds(line, call.line, stops):
                    return SamplesInteract(
                        f"The loop computes a number from the batch's size at {quoted(line)}, and "
                        f"uses it at {quoted(call.line)}, so that one record would change the "
                        "others' gradients. Use the expected batch size, which is a constant."
                    )
    return None


def _may_decide(escape: Escape, later: list[TapedCall]) -> bool:
    line, last = escape.place.line, later[-1].line
    until = last[1] if last[0] == line[0] and last > line else None
    return (
        escape.is_branch
        or escape.was_written()
        or (escape.shared is not None and source.is_changed_in_place(line))
        or source.may_branch(line, until)
        or any(source.is_conditional(call.line, line) for call in later)
        or (source.sets_attribute(line) and any(call.kind is CallKind.MODEL for call in later))
    )


def _takes_arrays(call: TapedCall, is_untraced: Callable[[Tensor], bool]) -> bool:
    given = leaves(call.arguments)
    return any(is_untraced(x) if isinstance(x, Tensor) else hasattr(x, "__array__") for x in given)


def _takes_other_tensors(call: TapedCall) -> bool:
    return any(isinstance(x, Tensor) and not isinstance(x, nn.Parameter) for x in call.inputs())


def _only_passes_on(call: TapedCall) -> bool:
    """``backward``, or a framework's division of the loss by one."""
    is_scalar = all(ref is not None and ref.is_loss for ref in call.results)
    return call.kind is CallKind.BACKWARD or (is_scalar and numbers_in(call.arguments) == [1])


def _read_too_early(escape: Escape) -> SamplesInteract:
    met = "" if escape.source == escape.place else f" Records meet in {escape.source}."
    return SamplesInteract(
        f"The loop hands the batch's values to Python in {escape.place}, and may then use them for "
        f"the loss, so that one record would change the others' gradients.{met} Read values for "
        "logging after backward(). Take no branch on them: a NaN record needs no skipping. Keep "
        "other such code in the model, or use eachgrad.PrivateTrainer, where it can be checked."
    )

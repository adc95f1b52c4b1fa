"""The hooks on the user's model, which cut the graph at its outputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.privacy.checks.passes import FollowedPass
from eachgrad.privacy.containers import leaves, map_tensors, tensors_in
from eachgrad.privacy.data.collation import stacked
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import PassLog
from eachgrad.privacy.flow.places import user_line
from eachgrad.privacy.flow.runner import AT_ONCE
from eachgrad.privacy.flow.shadows import StorageEntry
from eachgrad.privacy.flow.trail import Trail
from eachgrad.privacy.loop.batch_queue import IssuedBatch
from eachgrad.privacy.loop.model_call import ModelCall, record_dim, with_gradients
from eachgrad.privacy.loop.tape import CallKind, TapedCall
from eachgrad.privacy.loop.watch import LoopWatch, unwatched
from eachgrad.privacy.tracing.passes import TracedPass, begin
from eachgrad.privacy.tracing.tracer import Tracer


class Hook:
    """A bound method as a module hook. A copy of the module gets a hook that does nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self.method = method

    def __call__(self, *arguments: Any) -> Any:
        return self.method(*arguments) if self.method else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


class _Running(NamedTuple):
    """A call of the model that has not returned yet."""

    stack: ExitStack
    followed: FollowedPass | None
    issued: IssuedBatch | None
    taped: TapedCall | None
    is_padded: bool
    traced: TracedPass | None


class Listener(Protocol):
    def before_batch(self, issued: IssuedBatch) -> None:
        """The model is about to run on this batch."""

    def before_first_pass(self) -> None:
        """The model is about to record a graph, and backward has reached no other."""

    def on_zero_grad(self) -> None: ...


class Recorder:
    """Keeps the calls of the model that backward has reached, each with its batch."""

    def __init__(
        self, model: nn.Module, watch: LoopWatch, batch_dim: int, loop: Listener, tracer: Tracer
    ) -> None:
        for hook in internals.forward_hooks(model):
            if isinstance(hook, Hook) and hook.method is not None:
                hook.method.__self__.cleanup()  # type: ignore[attr-defined]
        self._model, self._watch, self._batch_dim = model, watch, batch_dim
        self._loop, self._tracer = loop, tracer
        self.reached: dict[ModelCall, IssuedBatch | None] = {}
        self._replayed: list[ModelCall] | None = None
        self._running: list[_Running] = []
        self.undo = ExitStack()  # What has been done to the model.
        for handle in (
            model.register_forward_pre_hook(Hook(self._before), with_kwargs=True, prepend=True),
            model.register_forward_hook(Hook(self._after), with_kwargs=True, always_call=True),
        ):
            self.undo.enter_context(handle)

    def cleanup(self) -> None:
        """Remove the hooks, so that the module is an ordinary one again."""
        self.undo.close()
        self.forget()
        self._watch.queue.drop(*self._watch.queue.open)
        self._watch.settle(stays_on=False)

    remove_hooks = cleanup

    def forget(self) -> None:
        """Drop what backward has sent so far."""
        for call, issued in self.reached.items():
            call.cotangents = {}
            if issued is not None:
                issued.tape.forget_backward()
        self.reached = {}
        self._loop.on_zero_grad()

    def end_interrupted_calls(self) -> None:
        """torch calls no hook after a KeyboardInterrupt."""
        while self._running:
            self._running.pop().stack.close()

    @contextmanager
    def replaying(self) -> Iterator[list[ModelCall]]:
        """Collect the model's calls, and keep them out of the step."""
        self._replayed = []
        try:
            yield self._replayed
        finally:
            self._replayed = None

    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        stack, followed, call, watch = ExitStack(), None, None, self._watch
        issued = watch.issued_batch_of(leaves((args, kwargs))) if self._replayed is None else None
        trains, pads, traced = torch.is_grad_enabled(), False, None
        if issued is not None and not issued.is_spent:
            _refuse_outer_wrapper()
            self._loop.before_batch(issued)
            watch.wake(issued)
            with unwatched():
                call = issued.tape.call(CallKind.MODEL, model, args, kwargs, user_line()[0], True)
            followed = issued.followed
            issued.was_trained_on |= trains and model.training
            issued.was_evaluated = True
            pads = not issued.piece.indices and self._needs_a_row(args, kwargs)
            if trains and issued.piece.indices:
                traced = begin(self._tracer, watch, followed.batch.records)
            stack.enter_context(followed.following(AT_ONCE if traced is None else traced.runner))
            if traced is not None:
                stack.callback(traced.end_call)
        elif self._replayed is None and (trains or model.training):
            issued, followed = None, self._follow_other_data(stack, args, kwargs)
        stack.enter_context(watch.not_taping())
        self._running.append(_Running(stack, followed, issued, call, pads, traced))
        if trains and not self.reached and self._replayed is None:
            self._loop.before_first_pass()
        return map_tensors(self._pad, (args, kwargs)) if pads else None

    def _follow_other_data(self, stack: ExitStack, args: Any, kwargs: Any) -> FollowedPass:
        """It is not the loader's, but may be private all the same, and must not be stored."""
        followed = FollowedPass(Trail(), self._model, stacked([], 1, 1), PassLog())
        for tensor in tensors_in((args, kwargs)):
            marks = mk.with_rank(mk.of_records([0]), tensor.ndim)
            followed.trail.mark(tensor, marks, StorageEntry(followed.batch, is_guess=False))
        stack.enter_context(followed.following())
        return followed

    def _needs_a_row(self, args: Any, kwargs: Any) -> bool:
        """Many models fail on an empty batch, so they get a row of zeros that is then cut off."""
        if all(self._pad(tensor) is tensor for tensor in tensors_in((args, kwargs))):
            return False
        with self._watch.modes.switched(False), ExitStack() as stack, torch.no_grad():
            stack.callback(self._follow_other_data(stack, (), {}).close)
            stack.callback(torch.clear_autocast_cache)  # Or torch 2.10 reuses casts with no graph.
            try:
                padded = map_tensors(self._pad, (args, kwargs))
                self._model.forward(*padded[0], **padded[1])
            except Exception:  # Another argument, such as a count of graphs, says that it is empty.
                return False
        return True

    def _pad(self, tensor: Tensor) -> Tensor:
        dim = record_dim(tensor, self._batch_dim)
        if tensor.ndim == 0 or tensor.shape[dim]:
            return tensor
        return tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])

    def _cut(self, tensor: Tensor) -> Tensor:
        dim = record_dim(tensor, self._batch_dim)
        return tensor.narrow(dim, 0, 0) if tensor.ndim and tensor.shape[dim] == 1 else tensor

    def _after(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self._running:
            return output
        stack, followed, issued, taped, is_padded, traced = self._running.pop()
        with stack, internals.no_function_modes():
            refusal = None if followed is None else followed.refusal(None)
            if refusal is None:
                if traced is not None and output is not None:
                    traced.give_outputs(with_gradients(output))
                output = map_tensors(self._cut, output) if is_padded else output
                output = self._tapped(output, (args, kwargs), issued, traced)
                if issued is not None and taped is not None:
                    issued.tape.note_results(taped, output, [])
        if followed is not None and refusal is not None:
            self._watch.switch_off()
            followed.close()
            raise refusal
        if issued is not None and not (torch.is_grad_enabled() or self._watch.is_in_for):
            self._watch.settle(stays_on=False)  # The batch may only have been looked at.
        return output

    def _tapped(
        self, output: Any, inputs: Any, issued: IssuedBatch | None, traced: TracedPass | None
    ) -> Any:
        outputs = with_gradients(output) if torch.is_grad_enabled() else []
        if not outputs:
            return output
        call = ModelCall(outputs, self._batch_dim, self._model, traced)
        if self._replayed is not None:
            self._replayed.append(call)
            return call.tapped(output, inputs, lambda call: None)
        return call.tapped(output, inputs, lambda call: self.reached.update({call: issued}))


def _refuse_outer_wrapper() -> None:
    if internals.is_inside_ddp():
        raise InvalidArgument(
            "The model runs inside a DistributedDataParallel that make_private was not given, so "
            "each rank would spend the whole budget by itself. Wrap the model first, and pass the "
            "wrapper as module=. Under a framework, use eachgrad.integrations."
        )

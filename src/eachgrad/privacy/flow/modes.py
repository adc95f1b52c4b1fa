"""Seeing each torch function and each operator that one thread runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, overrides

from eachgrad import internals
from eachgrad.internals import FakeTensor, TorchDispatchMode

Handler = Callable[[Any, Any, dict[str, Any]], Any]  # Takes a function, its args and its kwargs.

_DETACH, _LIFT = torch.ops.aten.detach.default, torch.ops.aten.lift_fresh.default


def wraps_others(kind: type[Tensor]) -> bool:
    """Whether tensors of this class, such as DTensor, run their operators on inner ones."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True
    follows_tuned_kernels = True

    def __init__(self, handler: Handler, is_tracing: bool = False) -> None:
        self.handler, self.is_on, self.is_tracing = handler, False, is_tracing

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing compiles meanwhile, and the wrapper would cost time at each call.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(wraps_others, types)):
            # DTensor works out its shapes on fake tensors, which a mode below this one handles.
            return func(*args, **(kwargs or {})) if FakeTensor in types else NotImplemented
        with internals.no_function_modes():
            if func is _DETACH and not isinstance(args[0], Tensor):  # A number that autograd saved.
                number = torch.from_numpy(np.array(args[0]))
                return self.handler(_LIFT, (number,), {}) if self.is_tracing else number
            return (self.handler if self.is_on else _plainly)(func, args, kwargs or {})


def _plainly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


class FunctionMode(overrides.TorchFunctionMode):
    follows_tuned_kernels = True

    def __init__(self, handler: Handler) -> None:
        self.handler, self.is_on = handler, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self.is_on:
            return func(*args, **(kwargs or {}))
        return self.handler(func, args, kwargs or {})


class _Eager:
    """Compiled code would hide its operators, and if it met a mode it would never compile again."""

    lock, users, stance = threading.Lock(), 0, ExitStack()

    @classmethod
    def count(cls, change: int) -> None:
        with cls.lock:
            if not cls.users:
                cls.stance.enter_context(torch.compiler.set_stance("force_eager"))
            cls.users += change
            if not cls.users:
                cls.stance.close()


@contextmanager
def eagerly() -> Iterator[None]:
    """A checkpoint's second run must take the path that its first took."""
    _Eager.count(1)
    try:
        yield
    finally:
        _Eager.count(-1)


class _Leftovers(threading.local):
    """Modes that were switched off during their own call, after which torch pushes them again."""

    def __init__(self) -> None:
        self.modes: list[OperatorMode | FunctionMode] = []


_leftovers = _Leftovers()


class Modes:
    """Modes that come and go at any time, as a loop that the user drives needs.

    ``with mode:`` would tie them to a block, and sets flags that all threads share.
    """

    def __init__(self, *modes: OperatorMode | FunctionMode) -> None:
        self._modes = modes
        self._sees_operators = any(isinstance(mode, OperatorMode) for mode in modes)
        self._thread: int | None = None

    @property
    def are_on(self) -> bool:
        return self._thread == threading.get_ident()

    def switch(self, on: bool) -> None:
        _leftovers.modes = [mode for mode in _leftovers.modes if not _remove(mode)]
        if on == self.are_on:
            return
        if self._sees_operators:
            _Eager.count(1 if on else -1)
        self._thread = threading.get_ident() if on else None
        for mode in self._modes:
            mode.is_on = on
            if on and mode in _leftovers.modes:
                _leftovers.modes.remove(mode)
            elif on:
                _stack_of(mode).push(mode)
            elif not _remove(mode):
                _leftovers.modes.append(mode)

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        before = self.are_on
        self.switch(on)
        try:
            yield
        finally:
            self.switch(before)


class _ModeStack(NamedTuple):
    depth: Callable[[], int]
    push: Callable[[Any], None]
    pop: Callable[[], Any]


_FUNCTIONS = _ModeStack(
    internals.function_mode_count, internals.push_function_mode, internals.pop_function_mode
)
_OPERATORS = _ModeStack(
    internals.dispatch_mode_count, internals.push_dispatch_mode, internals.pop_dispatch_mode
)


def _stack_of(mode: object) -> _ModeStack:
    return _FUNCTIONS if isinstance(mode, FunctionMode) else _OPERATORS


def _remove(mode: object) -> bool:
    """The user may have entered modes of their own since."""
    stack, above, found = _stack_of(mode), [], False
    while stack.depth() and not found:
        top = stack.pop()
        found = top is mode
        above += [] if found else [top]
    for other in reversed(above):
        stack.push(other)
    return found

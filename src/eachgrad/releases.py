"""What differs between the releases of torch that eachgrad supports: 2.10 and later."""

import inspect
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

from eachgrad.errors import EachgradError

NEWEST_TESTED = (2, 16, 0)

_APPLY = getattr(Function.apply, "__code__", None)
_BACKWARD = torch.autograd.backward.__code__

HIDES_BACKWARD = "handle_torch_function" not in _BACKWARD.co_names
"""Whether a torch function mode misses ``torch.autograd.backward``, as in 2.10.

``Tensor.backward`` is always seen.
"""


def _release() -> tuple[int, ...]:
    """A nightly build counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:3]))


def is_newer_than_tested() -> bool:
    return _release() > NEWEST_TESTED


def dtensor_has_second_derivatives() -> bool:
    """In 2.10, the backward passes of ``full_tensor`` and ``redistribute`` silently detach."""
    return _release() >= (2, 13)


def graph_keeper(root: torch.Tensor) -> torch.Tensor | None:
    """What to hold beside a graph's nodes. In 2.10 a custom Function's does not keep it alive."""
    return root if _release() < (2, 13) else None


def is_exporting() -> bool:
    """Under 2.10's ``torch.compile``, torch's own function always says yes."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_autocast_available(device: str) -> bool:
    """2.10 cannot compile torch's own function."""
    return device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)


def is_in_hidden_backward() -> bool:
    """Whether the torch function that a mode is now shown was called by such a backward."""
    frames = traceback.walk_stack(inspect.currentframe()) if HIDES_BACKWARD else ()
    return any(frame.f_code is _BACKWARD for frame, _ in frames)


def hidden_backward() -> EachgradError:
    return EachgradError(
        f"On torch {torch.__version__}, eachgrad cannot see a backward pass that starts with "
        "torch.autograd.backward(loss). Call loss.backward(), or upgrade torch."
    )


class FunctionCall(NamedTuple):
    """``function.apply(*args, **kwargs)``."""

    function: type[Function]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def running_function(frames: Iterable[FrameType]) -> FunctionCall | None:
    """The innermost call of a custom Function among ``frames``.

    Where ``apply`` is written in C, as in 2.16, only ``forward`` has a frame. Its arguments are
    then given as they stand now. If it takes no ``ctx`` and several classes share it, any of them
    may be named.
    """
    if _APPLY is not None:
        frame = next((frame for frame in frames if frame.f_code is _APPLY), None)
        return frame and FunctionCall(*(frame.f_locals[key] for key in ("cls", "args", "kwargs")))
    classes = {getattr(cls.forward, "__code__", None): cls for cls in _subclasses(Function)}
    for frame in frames:
        if (function := classes.get(frame.f_code)) is not None:
            args, kwargs = _arguments(frame)
            if args and isinstance(args[0], torch.autograd.function.BackwardCFunction):
                return FunctionCall(args[0]._forward_cls, args[1:], kwargs)  # type: ignore[attr-defined]
            if function.setup_context is not Function.setup_context:
                return FunctionCall(function, args, kwargs)
    return None


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    positional = frame.f_code.co_argcount
    args = (*map(values.get, names[:positional]), *values.get(rest or "", ()))
    kwargs = {name: values.get(name) for name in names[positional:]}
    return args, kwargs | values.get(keywords or "", {})

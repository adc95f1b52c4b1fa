"""A kernel runs only once it has matched its stock twin on this device, and has not been slower.

The two meet on made-up operands with the real ones' shapes and strides, so no record's values
decide anything. A verdict serves all sizes of a class, so that a new batch size rarely needs one.
"""

import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.internals import tree_leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LOG = logging.getLogger("eachgrad")
_SLOWER = 1.1  # Timing is noisy, and a choice that flips changes a seeded run's rounding.
_ROUNDS = 3
_TOLERANCES = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-8}  # Of the largest value.
_TOLERANCE = 2.0**-11
_LOCK = threading.RLock()  # One proof at a time, or they would spoil each other's timing.


@dataclass(frozen=True)
class ArgumentOutline:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # Only as far as it affects alignment.
    shift: float = 0.0  # Added to the made-up values.
    has_samples: bool = False  # On its first dimension.

    @classmethod
    def packed(
        cls,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        shift: float = 0.0,
        channels_last: bool = False,
    ) -> "ArgumentOutline":
        order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
        inner = (order[order.index(dim) + 1 :] for dim in range(len(shape)))
        strides = tuple(math.prod(shape[dim] for dim in dims) for dims in inner)
        return cls(shape, strides, dtype, shift=shift)

    def made_up(self, device: torch.device, generator: torch.Generator) -> Tensor:
        """Quarters from −2 to 2, which every dtype and TF32 hold exactly."""
        ends = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        values = torch.empty(self.offset + 1 + sum(ends), dtype=self.dtype, device=device)
        if self.dtype == torch.bool:
            values.random_(generator=generator)
        else:
            values.random_(-8, 9, generator=generator).div_(4).add_(self.shift)
        return values.as_strided(self.shape, self.strides, self.offset)


def outlined(*arguments: Any) -> tuple[Hashable, ...]:
    return tuple(
        ArgumentOutline(
            x.shape, x.stride(), x.dtype, int(x.storage_offset()) % 16, 0, x.is_floating_point()
        )
        if isinstance(x, Tensor)
        else x
        for x in arguments
    )


def _made_up(outlines: Any, device: torch.device) -> Any:
    generator = torch.Generator(device).manual_seed(0)

    def filled(x: Any) -> Any:
        if isinstance(x, ArgumentOutline):
            return x.made_up(device, generator)
        return tuple(map(filled, x)) if type(x) is tuple else x

    return filled(outlines)


def _with_few_samples(x: Any) -> Any:
    if isinstance(x, ArgumentOutline) and x.has_samples:
        return replace(x, shape=(min(x.shape[0], 2), *x.shape[1:]))
    return x


@lru_cache(maxsize=4096)
def _class_of(x: Any) -> Hashable:
    """What the choice of tiles, and Triton's own specialising, can tell apart."""
    if isinstance(x, ArgumentOutline):
        sizes = [(n - 1).bit_length() for n in x.shape]
        grains = [(n == 1, math.gcd(n, 16)) for n in (*x.shape[1:], *x.strides, x.offset)]
        return x.dtype, *sizes, *grains
    return tuple(map(_class_of, x)) if type(x) is tuple else x


class Proven(Generic[Arguments, Result]):
    """Calls `tuned` where it has proved itself, and `twin` elsewhere.

    `example` gives the outlines to prove it on, if not the arguments' own. A kernel that is not
    `timed` gives way only if it is wrong.
    """

    def __init__(
        self,
        name: str,
        tuned: Callable[Arguments, Result],
        twin: Callable[Arguments, Result],
        example: Callable[..., tuple[Hashable, ...]] = outlined,
        timed: bool = True,
    ) -> None:
        self.name, self.tuned, self.twin = f"Triton {name}", tuned, twin
        self._example, self._timed = example, timed
        self.verdicts: dict[Hashable, str | None] = {}  # Why it gave way, if it did.

    def __call__(self, *arguments: Arguments.args, **more: Arguments.kwargs) -> Result:
        if self.is_chosen(*arguments):
            try:
                return self.tuned(*arguments, **more)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # These very sizes may need another compilation.
                self._give_way(self._key(*arguments), f"it fails to compile or run: {error}")
        return self.twin(*arguments, **more)

    def is_chosen(self, *arguments: Any) -> bool:
        key = device, _ = self._key(*arguments)
        if device.type == "meta":
            return True
        if key not in self.verdicts:
            outlines = self._example(*arguments)
            with _LOCK, _unobserved(device):
                with suppress(torch.OutOfMemoryError):
                    self._prove(key, outlines, self._timed)
                if key not in self.verdicts:  # The twin needs more memory than the kernel.
                    self._prove(key, tuple(map(_with_few_samples, outlines)), timed=False)
        return self.verdicts[key] is None

    def _key(self, *arguments: Any) -> tuple[torch.device, Hashable]:
        first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        return first.device, (precision, _class_of(self._example(*arguments)))

    def _prove(self, key: tuple[torch.device, Hashable], outlines: Any, timed: bool) -> None:
        device = key[0]
        tuned: Callable[..., Any] = self.tuned
        twin: Callable[..., Any] = self.twin
        expected, example = twin(*_made_up(outlines, device)), _made_up(outlines, device)
        try:
            is_right = _agree(tuned(*example), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_way(key, f"it fails to compile or run: {error}")
            return
        if not is_right:
            self._give_way(key, "its result differs from the stock kernel's")
            return
        self.verdicts[key] = None
        if timed and not torch.are_deterministic_algorithms_enabled():
            ours, theirs = (seconds(kernel, example, device) for kernel in (tuned, twin))
            if ours > _SLOWER * theirs:
                self._give_way(key, f"it takes {ours / theirs:.1f} times as long", logging.INFO)

    def _give_way(self, key: Hashable, reason: str, level: int = logging.WARNING) -> None:
        if reason not in self.verdicts.values():
            _LOG.log(level, "eachgrad: a stock kernel replaces the %s, as %s", self.name, reason)
        self.verdicts[key] = reason


def _agree(found: Any, expected: Any) -> bool:
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        tolerance = max(_TOLERANCES.get(t.dtype, _TOLERANCE) for t in (ours, theirs))
        if ours.shape != theirs.shape:
            return False
        if (
            not (ours.float() - theirs.float()).abs().max()
            <= tolerance * theirs.float().abs().max()
        ):
            return False
    return True


def seconds(kernel: Callable[..., object], arguments: Any, device: torch.device) -> float:
    """The time of a few calls in a row, so that launching overlaps running as in a step."""
    if device.type != "cuda":
        return 0.0
    stream = torch.cuda.current_stream(device)
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    for _ in range(_ROUNDS):
        kernel(*arguments)
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


@contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    """A proof may fall within a forward pass, whose modes and autocast are not meant for it."""
    with ExitStack() as stack:
        stack.enter_context(internals.dispatch_modes_set_aside())
        stack.enter_context(internals.no_function_modes())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield

"""The torch calls that the user's loop made for one batch, around its call of the model."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.graph import nodes
from eachgrad.privacy.containers import Opaque, is_plain_list, leaves, mapped
from eachgrad.privacy.flow.log import Escape
from eachgrad.privacy.flow.places import SourceLine, frames, quoted
from eachgrad.privacy.refusals import Unrepeatable
from eachgrad.releases import running_function

SIZE_READS = (Tensor.size, Tensor.__len__, Tensor.numel, Tensor.nelement, Tensor.shape.__get__)  # type: ignore[attr-defined]
_BACKWARDS = (Tensor.backward, torch.autograd.backward)


class CallKind(Enum):
    TENSORS = auto()
    MODEL = auto()
    SIZE = auto()
    BACKWARD = auto()
    PYTHON = auto()  # It hands values to Python.


class Ref(Opaque):
    """Stands for a value that the batch held or a call made, without keeping it alive."""

    def __init__(self, memory: object = None, tensor: Tensor | None = None) -> None:
        self.memory = memory or object()  # Views share it.
        trained = tensor if tensor is not None and tensor.requires_grad else None
        self.is_loss = trained is not None and trained.ndim == 0
        self.has_float16_gradient = trained is not None and trained.dtype == torch.float16


class CallMode(NamedTuple):
    records_graph: bool
    autocast: tuple[str, torch.dtype, bool]

    @classmethod
    def now(cls, device: str) -> "CallMode":
        autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        return cls(torch.is_grad_enabled(), autocast)


@dataclass(eq=False)
class TapedCall:
    kind: CallKind
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]  # With a Ref for each value on the tape.
    line: SourceLine
    is_direct: bool  # Whether the line itself made it, and not a layer of torch's.
    mode: CallMode
    results: list[Ref | None] = field(default_factory=list)  # One for each leaf of the result.
    written: object = None  # The memory that it changed in place.
    sizes: Any = None
    escapes: list[Escape] = field(default_factory=list)
    scaler: Any = None  # The GradScaler that made it, to scale the loss.

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", ""))

    def inputs(self) -> list[Any]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Ref | Tensor)]


def memory_of(value: Ref | Tensor) -> object:
    return value.memory if isinstance(value, Ref) else id(value)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return internals.is_alias(first, second)


def _view_of(tensor: Tensor) -> object:
    try:
        with internals.no_function_modes():
            place = internals.storage_id(tensor), tensor.storage_offset(), tensor.stride()
            return *place, tensor.shape, tensor.dtype, tensor.requires_grad
    except RuntimeError:  # It is sparse, or one of torch.func's wrappers.
        return None


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (is_plain_list(leaf) and not isinstance(leaf, torch.Size))


@lru_cache(maxsize=256)
def _defaults(function: FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if type(p.default) in (int, float)}


def _without_defaults(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch's Python functions pass on their own defaults, which are not the loop's numbers."""
    if not (kwargs and isinstance(function, FunctionType)):
        return kwargs
    usual = _defaults(function)
    return {
        key: x for key, x in kwargs.items() if type(x) not in (int, float) or x != usual.get(key)
    }


def totals_of(batch: Any) -> list[float]:
    """What Python may compute, unseen, from a list or an array of the batch."""
    totals: list[float] = []
    for leaf in leaves(batch):
        if is_plain_list(leaf) or isinstance(leaf, np.ndarray):
            has_text = isinstance(leaf, list | tuple) and isinstance(leaf[0], str)
            values = np.asarray([*map(len, leaf)] if has_text else leaf)
            if values.dtype.kind in "iuf" and values.size:
                totals += [f(values).item() for f in (np.sum, np.max, np.min, np.mean)]
    return totals


class Tape:
    def __init__(
        self, batch: Any, records: int, device: str, on_freed: Callable[[Any], None]
    ) -> None:
        self.records, self._device, self._on_freed = records, device, on_freed
        self.calls: list[TapedCall] = []
        self._refs: dict[int, tuple[Callable[[], Any], Ref]] = {}
        self._views: dict[object, tuple[weakref.ref[Any], Ref]] = {}
        self.has_operators = False  # Whether some calls came from below torch's functions.
        self.has_unseen_calls = False  # Whether the watch paused, with the batch still waiting.
        self._functions: dict[int, TapedCall] = {}  # Custom Functions, by their node's number.
        self.loss: Tensor | None = None  # What backward was called on.
        self.totals = totals_of(batch)
        self.batch = [self._add(leaf, Ref()) for leaf in leaves(batch)]

    def _add(self, value: Any, ref: Ref) -> Ref | None:
        if isinstance(value, Tensor):
            self._refs[id(value)] = weakref.ref(value, self._on_freed), ref
            if (view := _view_of(value)) is not None:
                self._views[view] = weakref.ref(value.untyped_storage()), ref
        elif _is_value(value) or hasattr(value, "__array__"):
            self._refs[id(value)] = (lambda: value), ref
        else:
            return None
        return ref

    def ref(self, value: Any) -> Ref | None:
        found = self._refs.get(id(value))
        if found is not None and found[0]() is value:
            return found[1]
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return None
        # as_subclass and its like wrap the same memory anew, unseen.
        same = self._views.get(_view_of(value))
        return same[1] if same is not None and same[0]() is not None else None

    def live_tensors(self) -> Iterator[Tensor]:
        values = (value() for value, _ in list(self._refs.values()))
        return (value for value in values if isinstance(value, Tensor))

    def _as_argument(self, value: Any) -> Any:
        if self._functions and isinstance(value, Tensor) and nodes.is_custom(value.grad_fn):
            call = self._functions.get(nodes.sequence_number(value.grad_fn))
            if call is not None and self.ref(value) not in [*filter(None, call.results)]:
                kind: Any = nodes.function_class(value.grad_fn)
                call.function = kind.apply  # The frame may have left a doubt.
                call.results += [None] * (value.output_nr + 1 - len(call.results))
                call.results[value.output_nr] = self._add(value, Ref())
        return self.ref(value) or value

    def call(
        self,
        kind: CallKind,
        function: Any,
        args: Any,
        kwargs: Any,
        line: SourceLine,
        is_direct: bool,
    ) -> TapedCall:
        arguments = mapped(self._as_argument, (list(args), kwargs))
        self.calls.append(
            TapedCall(kind, function, arguments, line, is_direct, CallMode.now(self._device))
        )
        return self.calls[-1]

    def note_results(self, call: TapedCall, result: Any, given: list[Tensor]) -> None:
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor):
                call.results.append(self._add(leaf, Ref()))
                continue
            base = next((x for x in given if x is leaf or _share_memory(x, leaf)), None)
            memory = None if base is None else memory_of(self.ref(base) or base)
            call.written = memory if base is leaf else call.written
            call.results.append(self._add(leaf, Ref(memory, leaf)))

    def record(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        given: list[Tensor],
        result: Any,
        escapes: list[Escape],
        where: Callable[[], tuple[SourceLine, bool]],
    ) -> CallKind | None:
        """Add a call that has run, unless it only asked about a tensor."""
        writes = result is None and function.__name__ in ("__setitem__", "__set__")
        if (
            writes
            or isinstance(result, Tensor)
            or any(isinstance(x, Tensor) for x in leaves(result))
        ):
            kind = CallKind.TENSORS
        elif function in _BACKWARDS:
            kind = CallKind.BACKWARD
            with internals.no_dispatch_modes():
                self.loss = given[0].data if given and given[0].numel() == 1 else None
        elif escapes:
            kind = CallKind.PYTHON
        elif function in SIZE_READS:
            kind = CallKind.SIZE
        else:
            return None
        if not (internals.is_forward_ad_enabled() or torch.is_inference_mode_enabled()):
            self._record_custom_function(where)
        if function is Tensor.__deepcopy__:  # Its memo holds ids, which later tensors will reuse.
            function, args = copy.deepcopy, args[:1]
        self.has_operators |= isinstance(function, internals.OpOverload) and bool(numbers_in(args))
        call = self.call(kind, function, args, _without_defaults(function, kwargs), *where())
        if kind is CallKind.SIZE:
            call.sizes = result
        elif kind is CallKind.PYTHON:
            call.escapes = escapes
        call.written = memory_of(call.arguments[0][0]) if writes else None
        self.note_results(call, result, given)
        return kind

    def _record_custom_function(self, where: Callable[[], tuple[SourceLine, bool]]) -> None:
        """Its ``apply`` is not a torch function, so the first call in its forward tells of it."""
        number = nodes.next_sequence_number() - 1
        if number not in self._functions and (running := running_function(frames())):
            function, args, kwargs = running
            call = self.call(CallKind.TENSORS, function.apply, args, kwargs, *where())
            call.mode = call.mode._replace(records_graph=True)
            self._functions[number] = call

    def forget_backward(self) -> None:
        self.calls = [call for call in self.calls if call.kind is not CallKind.BACKWARD]

    def leading_to(self, *kinds: CallKind) -> list[TapedCall]:
        """The calls of these kinds up to the last backward, and those that they depend on."""
        refs: set[Ref] = set()
        memory: set[object] = set()
        found: list[TapedCall] = []
        for call in reversed(self.calls):
            is_goal = call.kind in kinds and (bool(found) or call.kind is CallKind.BACKWARD)
            if is_goal or call.written in memory or not refs.isdisjoint(call.results):
                found.append(call)
                inputs = call.inputs()
                refs.update(value for value in inputs if isinstance(value, Ref))
                memory.update(map(memory_of, inputs))
        return found[::-1]


def numbers_in(value: Any) -> list[Any]:
    found = []
    for leaf in leaves(value):
        parts = (
            [leaf.start, leaf.stop]
            if isinstance(leaf, slice)
            else leaf
            if is_plain_list(leaf)
            else [leaf]
        )
        found += [x for x in parts if isinstance(x, int | float) and not isinstance(x, bool)]
    return found


def unrepeatable(call: TapedCall, error: Exception) -> Unrepeatable:
    return Unrepeatable(
        f"The loop's line {quoted(call.line)} cannot be run again on fewer records, so eachgrad "
        "cannot check that a record's gradient is its own. Make the batch's tensors in collate_fn, "
        "and compute from them with torch alone; or use eachgrad.PrivateTrainer. "
        f"({type(error).__name__}: {error})"
    )

"""The trail: it sees each operator, keeps the marks up, and notes what leaves the tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.internals import tree_leaves, tree_map_only
from eachgrad.privacy.flow import arithmetic, movement
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch, Escape, PassLog, SharedWithPython
from eachgrad.privacy.flow.mark_cache import MarkCache, outline, plain_batch
from eachgrad.privacy.flow.modes import FunctionMode, Modes, OperatorMode
from eachgrad.privacy.flow.operation import BY_SHAPES, Operator, operator_of, tensors_among
from eachgrad.privacy.flow.places import Place, calling_line
from eachgrad.privacy.flow.propagation import INDEX_NAMES, Propagation, rule_for
from eachgrad.privacy.flow.runner import AT_ONCE, Runner
from eachgrad.privacy.flow.shadows import (
    Shadows,
    StorageEntry,
    TensorMarks,
    fills_its_storage,
    is_followable,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These operators ignore the values of their first argument.
_CONSTANT = _names("zeros_like ones_like full_like new_zeros new_ones new_full zero copy fill")
# So do these, and what fills their results is not seen: Python, a generator, a foreign kernel.
_UNTRACED = _names(
    """lift_fresh empty empty_like empty_strided new_empty new_empty_strided rand randn randint
    rand_like randn_like randint_like uniform normal bernoulli exponential random cauchy log_normal
    geometric"""
)
_TAKES_NUMBERS = _names("full full_like new_full fill scalar_tensor masked_fill floor_divide")
_CUTS = _names("slice split split_with_sizes")
_COUNTING = _names("cumsum bincount histc sum scatter_add index_add")
_LISTING = _names("_unique _unique2 unique_dim unique_consecutive")
_EXTENT_NAMES = ("offsets", "offs", "lengths", "batch_sizes")
# These are torch functions.
_USERS_CUTS = _names("__getitem__ narrow split chunk tensor_split")
_SHARES_MEMORY = _names("numpy __array__ __dlpack__")
READS_MEMORY = _SHARES_MEMORY | _names("tolist data_ptr")
_SHOWS_MEMORY = _names("__repr__ __format__ __deepcopy__ __reduce_ex__ storage untyped_storage")
_READS_LISTS = _names("tensor as_tensor asarray new_tensor new __getitem__ __setitem__")
_TO_NUMBERS = _names("__float__ __int__ __index__ __bool__ __complex__")
_MOST_LOGGED_VALUES = 16


class Forcing(NamedTuple):
    """At ``place``, all records but the first hold extreme values."""

    place: Place
    extreme: Callable[[Tensor], Tensor]


class Trail(Shadows):
    """While its modes are on, each operator's results get marks, and ``log`` grows."""

    def __init__(self) -> None:
        super().__init__()
        self.batch, self.log = Batch(0), PassLog()
        self.modes = Modes(OperatorMode(self.run_operator), FunctionMode(self.run_function))
        self.before_write: Callable[[Tensor], None] = lambda tensor: None
        self.forcing: Forcing | None = None
        self.runner = AT_ONCE
        self._propagation = Propagation(self.here, self._before_measuring)
        self._memory = MarkCache()
        self._calling, self._only_looks = "", False

    @contextmanager
    def following(self, batch: Batch, log: PassLog, runner: Runner = AT_ONCE) -> Iterator[None]:
        before = self.batch, self.log, self.runner
        self.batch, self.log, self.runner = batch, log, runner
        try:
            with self.modes.switched(True):
                yield
        finally:
            self.batch, self.log, self.runner = before

    def _before_measuring(self, name: str, tensors: list[Tensor]) -> None:
        self.runner.before_read(name, tensors)

    def run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Operators do not show what Python reads straight from a tensor's memory."""
        name = self._calling = getattr(func, "__name__", "")
        # one_hot reads the labels' range only to check it, once it is told how many there are.
        is_told = name == "one_hot" and [*args[1:], kwargs.get("num_classes", -1)][0] != -1
        self._only_looks = is_told or name in ("__repr__", "__format__")
        if read := _read_as_numbers(name, args, kwargs):
            with internals.no_function_modes():
                self.runner.before_read(name, read)
                args, kwargs = self._escape(name, read, (args, kwargs))
        elif name in READS_MEMORY or name == "__set__":
            with internals.no_function_modes():
                args = self._read_directly(name, args)
        elif name in _SHOWS_MEMORY:
            with internals.no_function_modes():
                self.runner.before_read(name, args[:1])
        return self.runner.run_function(func, args, kwargs)

    def _read_directly(self, name: str, args: Any) -> Any:
        self.runner.before_read(name, tensors_among(args))
        if name != "tolist":
            self.runner.before_write(name, args[0])
            self.before_write(args[0])
        return args if name == "__set__" else self._escape(name, args[:1], args)

    def _escape(self, name: str, tensors: Sequence[Tensor], args: Any) -> Any:
        """Note that these values leave the tensors. Return ``args``, forced if it is their turn."""
        readings = [r for r in map(self.read, tensors) if r and r.entry.shadow is not None]
        readings = [r for r in readings if r.entry.suspicion or r.marks.any()]
        if not readings or self._only_looks:
            return args
        place = self.here(name)
        source = next(filter(None, (reading.meeting for reading in readings)), place)
        is_branch = name == "item" and readings[0].tensor.dtype == torch.bool
        if name not in _SHARES_MEMORY:
            self.log.escapes.append(Escape(place, source, is_branch, calling_line()))
            return self._forced(place, readings, args)
        with internals.no_dispatch_modes():  # In place, so that a write by NumPy still arrives.
            if self.forcing is not None and self.forcing.place == place:
                args[0].data.copy_(self._forced(place, readings, args)[0])
            shared = None if args[0].is_inference() else SharedWithPython.of(args[0])
        self.log.escapes.append(Escape(place, source, False, calling_line(), shared))
        return args

    def _forced(self, place: Place, readings: Sequence[TensorMarks], args: Any) -> Any:
        if self.forcing is None or self.forcing.place != place:
            return args
        replaced = {}
        for tensor, marks, _ in readings:
            # A count that is forced would no longer fit the order that was sorted without it.
            if tensor.is_floating_point() or "sort" not in self.log.arranged_by:
                others = ~np.isin(marks, [mk.PUBLIC, *mk.of_records([0])]) & ~mk.mixed(marks)
                chosen = torch.as_tensor(others, device=tensor.device)
                replaced[id(tensor)] = self.forcing.extreme(tensor).where(chosen, tensor)
        return tree_map_only(Tensor, lambda tensor: replaced.get(id(tensor), tensor), args)

    def run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        log = self.log
        log.operations.append(func)
        if type(func) is not internals.OpOverload and isinstance(
            func, internals.HigherOrderOperator
        ):
            return self._lose_track(func.__name__, self.runner.run(func, args, kwargs))
        operator = operator_of(func)
        name = operator.name
        if operator.is_view and name != "lift_fresh":
            if log.arranged_by and name in _CUTS and self._calling in _USERS_CUTS:
                self._note_cut(operator.bound(args, kwargs))
            return self.runner.run(func, args, kwargs)
        if operator.is_pointwise or name in _TAKES_NUMBERS:
            self._note_numbers(name, [arg for arg in args if isinstance(arg, int | float)])
        elif log.details is not None and name in ("arange", "linspace"):
            log.details.numbers.append((self.here(name), list(args)))
        written = operator.written(args, kwargs)
        for tensor in written:
            self.before_write(tensor)
        if operator.is_collective:
            log.crosses_ranks = True
            result = self.runner.run(func, args, kwargs)
            return result if func.namespace == "c10d" else self._untraced(name, result)
        # bernoulli(p) and normal(mean) do read their first argument; their in-place forms do not.
        reads_parameters = name in ("bernoulli", "normal") and not written
        skips_first = name in _CONSTANT or (name in _UNTRACED and not reads_parameters)
        sources = [value for key, value in kwargs.items() if key not in operator.out_names]
        inputs = tensors_among([*args[skips_first:], *sources])
        entries = list(map(self.entry, inputs))
        if any(entries):
            is_usual = (
                rule_for(operator) in BY_SHAPES
                and not operator.returns_numbers
                and not (self.forcing or log.details)
            )
            if is_usual and name not in movement.SHUFFLING and (batch := plain_batch(entries)):
                return self._run_from_memory(
                    operator, args, kwargs, batch, entries, inputs, written
                )
            if readings := list(filter(None, map(self.read, inputs))):
                return self._run_on_marked(operator, args, kwargs, readings, written)
        result = self.runner.run(func, args, kwargs)
        if name in _UNTRACED or (
            self.batch.has_sparse_tensors and not all(map(is_followable, inputs))
        ):
            return self._untraced(name, result)
        if name == "randperm":
            self._note_arrangement(name)
        for tensor in written if skips_first or operator.out_names else ():
            if (old := self.entry(tensor)) is not None:
                self.mark(
                    tensor, mk.public(tensor.ndim), StorageEntry(old.batch, is_guess=old.is_guess)
                )
        return result

    def _run_from_memory(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        batch: Batch,
        entries: list[StorageEntry | None],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        result = self.runner.run(operator.func, args, kwargs)
        outputs, key = tensors_among([result]), None
        if all(map(fills_its_storage, outputs)) and len(written) <= 1:
            given = [entry and entry.shadow for entry in entries]
            key = operator, *given, *kwargs, outline((args, [*kwargs.values()], outputs))
            if (shadows := self._memory.recall(key)) is not None:
                for output, shadow in zip(outputs, shadows, strict=True):
                    self.replace(output, StorageEntry(batch, shadow, False))
                return result
        if readings := list(filter(None, map(self.read, inputs))):
            self._mark_results(operator, args, kwargs, readings, written, result)
            if key is not None:
                self._memory.keep(key, list(map(self.entry, outputs)))
        return result

    def _run_on_marked(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        readings: list[TensorMarks],
        written: list[Tensor],
    ) -> Any:
        func, name = operator.func, operator.name
        if self.log.details is not None:
            shapes = {tuple(r.tensor.shape): r.marks for r in readings if r.marks.size > 1}
            self.log.details.marks_by_shape |= shapes
        if operator.returns_numbers:
            args = self._escape("item", [r.tensor for r in readings], args)
            result = self.runner.run(func, args, kwargs)
            self.log.operations += [result] if isinstance(result, bool) else []
            return result
        if name in _LISTING or (name == "nonzero" and readings[0].meeting):
            self._note_arrangement(name)
            args = self._escape(name, [readings[0].tensor], args)
            return self._lose_track(name, self.runner.run(func, args, kwargs))
        readings = self._without_offsets(operator, args, kwargs, readings)
        if not readings:
            return self.runner.run(func, args, kwargs)
        if written and rule_for(operator) is None:
            return self._measure_then_run(operator, args, kwargs, readings, written)
        return self._mark_results(
            operator, args, kwargs, readings, written, self.runner.run(func, args, kwargs)
        )

    def _mark_results(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        readings: list[TensorMarks],
        written: list[Tensor],
        result: Any,
    ) -> Any:
        func, name, outputs = operator.func, operator.name, tensors_among([result])
        if not all(map(is_followable, outputs)):
            return self._lose_track(name, result)
        if name in movement.ARRANGING or (operator.decides_shape and _has_mask(args)):
            dim = operator.bound(args, kwargs)["dim"] if name == "sort" else None
            varying = (r.marks for r in readings if len(np.unique(r.marks)) > 1)
            if any(dim is None or marks.shape[dim] > 1 for marks in varying):
                self._note_arrangement(name)
        if not any(map(Tensor.numel, outputs)):
            return result
        if rule_for(operator) not in BY_SHAPES:  # Its rule may look at the indices.
            given = tensors_among([*args, *kwargs.values(), *outputs])
            indices = [x for x in given if not x.is_floating_point()]
            self.runner.before_read(name, indices if rule_for(operator) else [])
        found, entry, meeting = self._propagation.through(operator, args, kwargs, readings, outputs)
        if meeting is not None and self.forcing is not None and not written:
            result = func(*self._forced(meeting, readings, args), **kwargs)
            outputs = tensors_among([result])
        if written and rule_for(operator) is arithmetic.batch_norm:
            outputs, found = outputs + written, found + [found[1]] * len(written)
        if name == "_cudnn_rnn":  # Its last result is the parameters' own memory.
            outputs, found = outputs[:-1], found[:-1]
        for output, marks in zip(outputs, found, strict=True):
            self.mark(output, mk.fitted(marks, output.shape), entry)
        if name in movement.SHUFFLING and movement.has_moved(readings[0].marks, found[0]):
            self.log.moves.append(self.here(name))
        return result

    def _measure_then_run(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        readings: list[TensorMarks],
        written: list[Tensor],
    ) -> Any:
        """Measuring reruns the operator, so it must come before the inputs are overwritten."""
        if not all(map(is_followable, written)):
            return self._lose_track(operator.name, self.runner.run(operator.func, args, kwargs))
        found, entry, _ = self._propagation.through(operator, args, kwargs, readings, written)
        result = self.runner.run(operator.func, args, kwargs)
        for tensor, marks in zip(written, found, strict=True):
            self.mark(tensor, mk.fitted(marks, tensor.shape), entry)
        everything = mk.joined(mk.joined_over(reading.marks).reshape(()) for reading in readings)
        for other in tensors_among([result]):
            if not any(other is tensor for tensor in written):
                origin = entry.origin or self.here(operator.name)
                self.mark(other, mk.fitted(everything, other.shape), entry._replace(origin=origin))
        return result

    def _without_offsets(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], readings: list[TensorMarks]
    ) -> list[TensorMarks]:
        """A running total of sizes says where a record lies, and need not change what it holds."""
        kept = []
        for reading in readings:
            tensor, meeting = reading.tensor, None
            if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
                meeting = reading.meeting
            if meeting is not None:
                given = operator.bound(args, kwargs)
                names = _EXTENT_NAMES + INDEX_NAMES * (meeting.operation in _COUNTING)
                if any(tensor is x for name in names for x in tree_leaves(given.get(name))):
                    self._escape(operator.name, [tensor], args)
                    self.log.gaps.append(self.here(operator.name))
                    continue
            kept.append(reading)
        return kept

    def _note_numbers(self, name: str, numbers: list[Any]) -> None:
        self.log.numbers += numbers
        if numbers and self.log.details is not None:
            self.log.details.numbers.append((self.here(name), numbers))

    def _note_cut(self, given: dict[str, Any]) -> None:
        """Cutting a sorted or selected list may drop one record's rows because of another's."""
        reading = self.read(given["self"])
        if reading is not None and reading.marks.shape[given["dim"]] > 1:
            self.log.gaps.append(self.here("a cut through several records' rows"))

    def _note_arrangement(self, name: str) -> None:
        self.log.arranged_by.add(name)
        self.log.moves.append(self.here(name))
        self.batch.is_reordered = True

    def _untraced(self, name: str, result: Any) -> Any:
        for tensor in tensors_among([result]):
            self.mark(tensor, None, StorageEntry(self.batch))
            if name == "lift_fresh":
                if tensor.numel() <= _MOST_LOGGED_VALUES and is_followable(tensor):
                    self._note_numbers("tensor", tensor.flatten().tolist())
                elif self.batch.has_python_values or self.log.escapes:
                    self.log.gaps.append(self.here("a tensor made from Python's values"))
            elif name in _UNTRACED and "empty" not in name and tensor.numel() == 1:
                self.runner.before_read(name, [tensor])
                self.log.draws[self.here(name)] = tensor.clone()
        return result

    def _lose_track(self, name: str, result: Any) -> Any:
        self.log.gaps.append(self.here(name))
        for tensor in tensors_among([result]):
            self.batch.has_sparse_tensors |= not is_followable(tensor)
            self.mark(tensor, None, StorageEntry(self.batch))
        return result


def _read_as_numbers(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """torch hides from operator modes while it makes a tensor of a list, such as ``[1, x]``."""
    if name in _TO_NUMBERS:  # From a constructor that is no torch function, as ``torch.Tensor``.
        is_hidden = internals.is_dispatch_hidden()
        return [args[0]] * is_hidden
    if name not in _READS_LISTS:
        return []
    given = [*args, *kwargs.values()]
    if name.endswith("item__") and isinstance(args[1], tuple):  # Its own tensors are indices.
        given = [*args[1], *args[2:]]
    return [x for value in given if isinstance(value, list | tuple) for x in _listed(value)]


def _listed(values: Sequence[Any]) -> list[Tensor]:
    if {*map(type, values)} <= {int, float, bool}:
        return []
    inner = (_listed(x) if isinstance(x, list | tuple) else [x] for x in values)
    return [x for some in inner for x in some if isinstance(x, Tensor)]


def _has_mask(args: Any) -> bool:
    return any(tensor.dtype == torch.bool for tensor in tensors_among(args[1:]))

"""Each record's own loss, from code that returns one number for a batch.

The code is given one record at a time, as a batch of one, so every mean and count in it is that
record's own. Three ways give the same losses:

1. It runs once, under ``vmap``, and its modules run on the whole batch (``folding.py``).
2. If ``vmap`` gives up, it runs for each record in turn. The calls that were folded before then
   are not made again: each record gets its own part of their results.
3. A module that no such call answers runs on each record alone.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import InvalidArgument, SamplesInteract
from eachgrad.gradients.record_losses import as_autocast_would, can_map, for_one_record
from eachgrad.graph import nodes
from eachgrad.internals import functorch
from eachgrad.precision import widened
from eachgrad.privacy.containers import is_plain_list, map_tensors, mapped, tensors_in
from eachgrad.privacy.flow.modes import FunctionMode, Modes
from eachgrad.privacy.flow.places import is_library, quoted, user_line
from eachgrad.privacy.hosted.branches import Branches
from eachgrad.privacy.hosted.folding import CallArguments, FoldedCall, Folding, KnownDims
from eachgrad.privacy.hosted.kept_values import KeptValues, idle_metrics, replaced
from eachgrad.privacy.hosted.paths import for_each_record
from eachgrad.privacy.hosted.withheld import Withheld
from eachgrad.privacy.randomness import PythonState

_PYTHON_VALUE = Withheld("a value of the batch that is no tensor", prints=False)
_READS = ("item", "tolist", "numpy")
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_NEXT_TO_NOTHING = 1e-6


class _Unfoldable(Exception):
    """A folded call turned out to pass on more than it returns. It will not be folded again."""


class ScalarLoss:
    """A ``batch_losses``. ``loss_of`` maps a batch to a scalar, or to None if it has no loss.

    ``holder`` is the ``self`` of the user's code, on which it may keep raw values. ``count`` gives
    a batch's number of records, which share the rows of each tensor equally.
    """

    def __init__(
        self,
        loss_of: Callable[[Any], Any],
        name: str,
        model: nn.Module,
        holder: object,
        count: Callable[[Any], int],
    ) -> None:
        self.func = loss_of  # As a partial's, so that errors can point to it.
        self._name, self._model, self._holder, self._count = name, model, holder, count
        self._layouts = KnownDims()
        self._is_first = True  # Until a batch of several records has passed.
        self._has_had_a_graph = False
        self.slowdowns: list[str | None] = []  # Why each batch of several records was slow.
        self.kept: dict[str, None] = {}  # The attributes whose changes were taken back.

    def __call__(self, batch: Any) -> Tensor:
        records = self._count(batch)
        values = KeptValues(self._holder, self._model)
        modules, this = values.modules, _LossPass(self.func, self._name, values, self.kept)
        # A module's call goes through this attribute, if it has one. A hook could not replace it.
        calls = ((x, "_compiled_call_impl", partial(this.call, x)) for x in modules)
        with replaced([*calls, *idle_metrics(modules, lambda: this.folding is None)]):
            if records == 1:
                return self._with_a_graph(this.alone(batch)[None], this)
            try:
                losses = self._of_several(this, batch, records, modules)
            finally:
                this.calls = []  # Or the outputs would live until the next collection of cycles.
            self._refuse_comparisons(this, batch, losses)
            return self._with_a_graph(losses, this)

    def _with_a_graph(self, losses: Tensor, this: "_LossPass") -> Tensor:
        """Code may give a record None or a constant. If it never gives more, that is its fault."""
        self._has_had_a_graph |= losses.requires_grad
        if losses.requires_grad or not (self._has_had_a_graph or this.has_skipped):
            return losses
        weight = next(weight for weight in self._model.parameters() if weight.requires_grad)
        return losses + weight.flatten()[:0].sum()

    def _of_several(
        self, this: "_LossPass", batch: Any, records: int, modules: list[nn.Module]
    ) -> Tensor:
        rows = len(tensors_in(batch)[0]) // records
        while True:
            try:
                with _buffers_hold_no_record(modules):
                    losses = this.together(batch, records, rows, self._layouts)
            except _Unfoldable:
                continue
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # If the fault is the code's own, the loop meets it again.
                reason = _reason(error)
                break
            self.slowdowns.append(None)
            return losses
        losses, is_alone = this.in_turn(batch, records, rows)
        slow = "it and the model run" if is_alone else "all of it but the model runs"
        self.slowdowns.append(
            f"{self._name} cannot take all records at once, so {slow} for each record in turn. "
            f"That is exact, but slower. {reason}"
        )
        return losses

    def _refuse_comparisons(self, this: "_LossPass", batch: Any, losses: Tensor) -> None:
        """A loss that only compares records is zero for each alone, and would train nothing."""
        if not self._is_first:
            return
        # Only an error can follow from this read, so the trail need not see it.
        with torch.no_grad(), internals.no_function_modes(), internals.no_dispatch_modes():
            has_none = bool((losses.abs() < _NEXT_TO_NOTHING).all())
        if has_none and this.alone(batch).abs() > 1e3 * _NEXT_TO_NOTHING:
            raise SamplesInteract(
                f"{self._name} gives a batch a loss, but none to any of its records alone. So it "
                "compares records, as a contrastive loss does, and clipping cannot bound what one "
                "record does. Put what a record is compared with into that record."
            )
        self._is_first = False


class _LossPass:
    """The user's code on one batch."""

    def __init__(
        self, loss_of: Callable[[Any], Any], name: str, values: KeptValues, kept: dict[str, None]
    ) -> None:
        self._loss_of, self._name, self._kept = loss_of, name, kept
        self._values = values
        self._modes = Modes(FunctionMode(self._run_function))
        self.folding: Folding | None = None  # While under vmap.
        self._mapped: Tensor | None = None
        self._is_folded = False  # Inside a module that runs on the whole batch.
        self.calls: list[FoldedCall] = []
        self.has_skipped = False  # Whether a record had no loss.
        self._record, self._answered, self._has_run_alone = 0, 0, False

    def alone(self, batch: Any) -> Tensor:
        try:
            with self._modes.switched(True):
                loss = self._loss_of(batch)
        finally:
            self._kept |= dict.fromkeys(self._values.take_back())
        if isinstance(loss, Withheld):
            raise loss.refusal()
        if loss is None:
            self.has_skipped = True
            return tensors_in(batch)[0].new_zeros((), dtype=torch.float32)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InvalidArgument(
                f"{self._name} must give one number, as a tensor, but for one record it gave "
                f"{found}. Reduce it with mean or sum."
            )
        return widened(loss.reshape(()) if loss.ndim else loss)

    def together(self, batch: Any, records: int, rows: int, layouts: KnownDims) -> Tensor:
        tensors, self.calls, self._python = tensors_in(batch), [], PythonState.now()
        if (other := next((x for x in tensors if not can_map(x)), None)) is not None:
            raise TypeError(f"The batch holds a {type(other).__name__}")
        self._branches = Branches(tensors[0].device)

        def loss_of(*record: Tensor) -> Tensor:
            self.folding, self._mapped = Folding(layouts, records, rows), record[0]
            self.calls, own = self.folding.calls, iter(record)

            def stand_in(leaf: Any) -> Any:
                if isinstance(leaf, Tensor):
                    return next(own)
                return [_PYTHON_VALUE] * rows if _has_rows(leaf, records * rows) else leaf

            loss = self.alone(mapped(stand_in, batch, copies=True))
            if self.has_skipped:  # It may have caught an error of vmap's.
                raise RuntimeError("It returns None")
            return loss

        # The code may write to its batch, and must find it whole if it runs again.
        plain = (x if type(x) is Tensor else x.as_subclass(Tensor) for x in tensors)
        copies = [x.clone().unflatten(0, (records, rows)) for x in plain]
        try:
            losses: Tensor = torch.vmap(loss_of, randomness="different")(*copies)
        finally:
            self.folding = self._mapped = None
        return losses

    def in_turn(self, batch: Any, records: int, rows: int) -> tuple[Tensor, bool]:
        """The losses, and whether a module with weights had to run for a record alone."""

        def loss_of(record: int) -> Tensor:
            def own(leaf: Any) -> Any:
                if not _has_rows(leaf, records * rows):
                    return leaf
                part = leaf[record * rows : (record + 1) * rows]
                return part.clone() if isinstance(part, Tensor) else part

            self._record, self._answered = record, 0
            self._python.restore()  # As under vmap, the records share Python's draws.
            return self.alone(mapped(own, batch, copies=True))

        if self.calls:
            # A part of a folded result has no way back to this run's inputs, for autograd.grad.
            with suppress(Exception):
                for call in self.calls:
                    call.cut()
                return torch.stack(for_each_record(loss_of, records)), self._has_run_alone
            self.calls = []
        return torch.stack(for_each_record(loss_of, records)), True

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run: Callable[..., Any] = internals.eager_call(module)
        given = args, kwargs
        if self._is_folded or not (self.folding or self.calls):
            return run(*args, **kwargs)
        if self.folding is None:
            return self._answer(module, run, given)
        with self._modes.switched(False):
            key = self.folding.key(module, given)
            if key is not None:
                self._check_inputs(tensors_in(given))
                self._is_folded = True
                try:
                    result = self.folding.call(module, key, run, given)
                except torch.OutOfMemoryError:
                    raise
                except Exception:  # Its arguments may be for one record in ways that do not show.
                    result = NotImplemented
                finally:
                    self._is_folded = False
                if result is not NotImplemented:
                    return result
        result = run(*args, **kwargs)
        if key is not None:
            self.folding.never(module, key)
        return result

    def _answer(self, module: nn.Module, run: Callable[..., Any], given: CallArguments) -> Any:
        upcoming = self.calls[self._answered : self._answered + 1]
        if upcoming and upcoming[0].module is module:
            self._answered += 1
            with self._modes.switched(False):
                if upcoming[0].answers(self._record, given):
                    return upcoming[0].answer(self._record)
        self._has_run_alone |= bool(internals.own_parameters(module))
        return run(*given[0], **given[1])

    def _run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "backward":
            raise InvalidArgument(
                f"{self._name} calls backward() itself, so its gradient would get no clipping or "
                "noise. Leave that call to the trainer."
            )
        if self.folding is None:
            # A checkpoint will run this call again, without us, and must save the same tensors.
            is_plain = nodes.is_packing() or Withheld in map(type, args)
            return func(*args, **kwargs) if is_plain else for_one_record(func, args, kwargs, None)
        if name == "__get__":
            return func(*args)
        given = [*args, *kwargs.values()]
        given += [x for some in given if isinstance(some, list | tuple) for x in some]
        self._check_inputs(x for x in given if isinstance(x, Tensor))
        if Withheld in map(type, given):
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and functorch.is_batchedtensor(args[0]):
            if name in (*_READS, "__format__", "__repr__"):
                value = Withheld(f"the value that is read at {quoted(user_line()[0])}")
                return value if name in _READS else repr(value)
            if name == "__bool__" and args[0].numel() == 1:
                return self._branches.agreed(args[0])
        if name.endswith(_LOSSES):
            args = map_tensors(as_autocast_would, args)
        return for_one_record(func, args, kwargs, self._mapped)

    def _check_inputs(self, tensors: Iterable[Tensor]) -> None:
        assert self.folding is not None
        if nodes.is_packing():
            raise RuntimeError("A checkpoint must lie inside a module, to run again on the batch")
        for call in filter(None, map(self.folding.source_of, tensors)):
            self.folding.never(call.module, call.key)
            raise _Unfoldable


def _has_rows(leaf: Any, rows: int) -> bool:
    is_array = isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0
    return (is_array or is_plain_list(leaf)) and len(leaf) == rows


@contextmanager
def _buffers_hold_no_record(modules: list[nn.Module]) -> Iterator[None]:
    """A tensor of vmap's cannot outlive it. In the loop, the run's checks see such a write."""
    tables = [
        (internals.own_buffers(module), dict(internals.own_buffers(module)))
        for module in modules
        if internals.own_buffers(module)
    ]
    try:
        yield
    finally:
        for table, before in tables:
            if any(x is not None and functorch.is_batchedtensor(x) for x in table.values()):
                table.update(before)
                raise RuntimeError("It writes a record's values to a buffer")


def _reason(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [(f.filename, f.lineno or 0) for f in frames if not is_library(f.filename)]
    place = f"It stops at {quoted(lines[-1])}. " if lines else ""
    # torch's and Withheld's further advice is not for this case.
    cause = str(error).partition(", which is withheld")[0].partition(". ")[0]
    return f"{place}{cause.strip().rstrip('.')}."

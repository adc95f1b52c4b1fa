"""Running a module once for all records, from inside code that sees one record under ``vmap``.

The records' inputs are folded into one ordinary batch, and ``vmap`` is set aside for the call. So
the module keeps its usual kernels, branches and checkpoints. Whether it keeps the records apart is
for the run's checks to say, as it is for any model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.gradients.record_losses import as_autocast_would, records_first
from eachgrad.graph.nodes import next_sequence_number, sequence_number
from eachgrad.internals import functorch
from eachgrad.privacy.containers import leaves, map_tensors, mapped, tensors_in
from eachgrad.privacy.hosted.paths import off_the_path
from eachgrad.privacy.hosted.withheld import Withheld

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]  # A call's arguments.
RecordDims = tuple[int, ...]  # For each tensor that a module returns, where the records lie.
# By the ranks of a call's tensors. None if the module must run under vmap.
KnownDims = WeakKeyDictionary[nn.Module, dict[RecordDims, RecordDims | None]]

_SCALAR = Withheld("a record's own number, inside a module that runs on the whole batch")


@dataclass
class FoldedCall:
    """A module's one run on all the records."""

    module: nn.Module
    key: RecordDims
    given: CallArguments
    is_folded: list[bool]  # For each tensor of ``given``.
    result: Any
    dims: RecordDims
    records: int
    nodes: range  # The sequence numbers of the autograd nodes that it made.
    versions: list[int] = field(init=False)
    pieces: list[tuple[Tensor, ...]] = field(init=False)

    def __post_init__(self) -> None:
        self.versions = [internals.version(tensor) for tensor in tensors_in(self.result)]

    def answers(self, record: int, given: CallArguments) -> bool:
        """Whether this record alone makes the very same call, and the result is still whole."""
        ours = leaves(_own_inputs(self.given, self.is_folded, record, self.records))
        theirs = leaves(given)
        is_whole = self.versions == [
            internals.version(tensor) for tensor in tensors_in(self.result)
        ]
        return is_whole and len(ours) == len(theirs) and all(map(_same, ours, theirs))

    def cut(self) -> None:
        """Once for all records: a slice each would cost the whole tensor again in backward."""
        pairs = zip(tensors_in(self.result), self.dims, strict=True)
        self.pieces = [x.split(x.shape[dim] // self.records, dim) for x, dim in pairs]

    def answer(self, record: int) -> Any:
        pieces = iter(self.pieces)
        return map_tensors(lambda _: next(pieces)[record].clone(), self.result)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    is_plain = isinstance(first, int | float | str | list | tuple) and type(first) is type(second)
    return first is second or first is _SCALAR or (is_plain and first == second)


def _own_inputs(given: CallArguments, is_folded: list[bool], record: int, records: int) -> Any:
    flags = iter(is_folded)

    def own(tensor: Tensor) -> Tensor:
        rows = len(tensor) // records if next(flags) else None
        return tensor if rows is None else tensor[record * rows : (record + 1) * rows]

    return map_tensors(own, given)


class Folding:
    """The folded calls of one pass under ``vmap``. A record has ``rows`` rows on dimension 0."""

    def __init__(self, layouts: KnownDims, records: int, rows: int) -> None:
        self._layouts, self._records, self._rows = layouts, records, rows
        self._level = functorch.current_level()
        self.calls: list[FoldedCall] = []

    def key(self, module: nn.Module, given: CallArguments) -> RecordDims | None:
        """What to remember this kind of call by, or None if it cannot be folded."""
        found = leaves(given)
        tensors = [leaf for leaf in found if isinstance(leaf, Tensor)]
        each = list(filter(functorch.is_batchedtensor, tensors))
        key = tuple(tensor.ndim for tensor in tensors)
        can_fold = (
            any(tensor.ndim for tensor in each)
            and functorch.maybe_current_level() == self._level
            and all(tensor.shape[:1] in ((), (self._rows,)) for tensor in each)
            and not any(isinstance(leaf, Withheld) for leaf in found)
            and self._layouts.get(module, {}).get(key, ()) is not None
            # A module without weights is a loss or an augmentation, and may look across its batch.
            and next(module.parameters(), None) is not None
        )
        return key if can_fold else None

    def never(self, module: nn.Module, key: RecordDims) -> None:
        self._layouts.setdefault(module, {})[key] = None

    def call(
        self, module: nn.Module, key: RecordDims, run: Callable[..., Any], given: CallArguments
    ) -> Any:
        """Each record's own result, or NotImplemented if the module does not give one for each."""
        with internals.outside_the_transform():
            found = self._on_the_batch(module, key, run, given)
            if found is None:
                self.never(module, key)
                return NotImplemented
            self.calls.append(found)
            dims = iter(found.dims)
            return map_tensors(lambda tensor: self._unfolded(tensor, next(dims)), found.result)

    def _on_the_batch(
        self, module: nn.Module, key: RecordDims, run: Callable[..., Any], given: CallArguments
    ) -> FoldedCall | None:
        given = map_tensors(_without_scalars, given)
        is_folded = [self._has_rows(tensor) for tensor in tensors_in(given)]
        dims, alone = self._layouts.get(module, {}).get(key), None
        if dims is None:
            with off_the_path():
                first = _own_inputs(map_tensors(self._folded, given), is_folded, 0, self._records)
                alone = _shapes_alone(module, first)
            if alone is None:
                return None
        given = map_tensors(self._folded, given)
        start = next_sequence_number()
        result = run(*given[0], **given[1])
        nodes = range(start, next_sequence_number())
        shapes = _shapes(result) or []
        dims = dims if alone is None else _growing_dims(alone, shapes, self._records)
        if dims is None or len(dims) != len(shapes):
            return None
        self._layouts.setdefault(module, {})[key] = dims
        return FoldedCall(module, key, given, is_folded, result, dims, self._records, nodes)

    def _has_rows(self, tensor: Tensor) -> bool:
        """A mask or a first state that was made for one record is repeated for the others."""
        is_for_one = tensor.ndim > 1 and len(tensor) == self._rows
        return functorch.is_batchedtensor(tensor) or is_for_one

    def _folded(self, tensor: Tensor) -> Tensor:
        if functorch.is_batchedtensor(tensor):
            return records_first(tensor).flatten(0, 1)
        return torch.cat([tensor] * self._records) if self._has_rows(tensor) else tensor

    def _unfolded(self, tensor: Tensor, dim: int) -> Tensor:
        parts = as_autocast_would(tensor).unflatten(dim, (self._records, -1))
        return internals.batched(parts, dim, self._level)

    def source_of(self, tensor: Tensor) -> FoldedCall | None:
        """The call that made a tensor which a hook or an attribute has passed on."""
        if tensor.grad_fn is None or functorch.is_batchedtensor(tensor):
            return None
        number = sequence_number(tensor.grad_fn)
        return next((call for call in self.calls if number in call.nodes), None)


def _without_scalars(tensor: Tensor) -> Any:
    """transformers hands every layer the count of tokens, and only the loss reads it."""
    return _SCALAR if functorch.is_batchedtensor(tensor) and not tensor.ndim else tensor


def _shapes(result: Any) -> list[torch.Size] | None:
    """None if a part of it, such as the loss, could not be shared out among the records."""
    found = leaves(result)
    shapes = [leaf.shape for leaf in found if isinstance(leaf, Tensor)]
    has_numbers = any(isinstance(x, float | np.ndarray | list | tuple | Withheld) for x in found)
    return shapes if shapes and all(shapes) and not has_numbers else None


def _shapes_alone(module: nn.Module, given: CallArguments) -> list[torch.Size] | None:
    """Those of its results for one record. Its state, such as spectral norm's, is left alone."""
    given = mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, given, copies=True)
    before = tensors_in(given)
    with torch.no_grad(), _on_copies_of_its_buffers(module):
        result = module(*given[0], **given[1])
    fills_a_cache = list(map(id, before)) != list(map(id, tensors_in(given)))
    return None if fills_a_cache else _shapes(result)


@contextmanager
def _on_copies_of_its_buffers(module: nn.Module) -> Iterator[None]:
    tables = [
        (internals.own_buffers(layer), dict(internals.own_buffers(layer)))
        for layer in module.modules()
    ]
    try:
        for table, before in tables:
            table.update({name: x.clone() for name, x in before.items() if x is not None})
        yield
    finally:
        for table, before in tables:
            table.update(before)
        torch.clear_autocast_cache()  # Or the next call would reuse casts that have no gradient.


def _growing_dims(
    alone: list[torch.Size], together: list[torch.Size], records: int
) -> RecordDims | None:
    """For each result, the one dimension that is ``records`` times as long as for one record."""
    dims = []
    for one, many in zip(alone, together, strict=False):
        found = [dim for dim, pair in enumerate(zip(one, many, strict=False)) if len({*pair}) > 1]
        if len(one) != len(many) or len(found) != 1 or many[found[0]] != one[found[0]] * records:
            return None
        dims += found
    return tuple(dims) if len(alone) == len(together) else None

"""Marks for an operator without a rule: rerun it with some records changed, and see what moves.

Each record is changed in its own half of the reruns, as in the engine's probe. The test is for
equal bits, so it needs no tolerance, and NaN passes through a weight of zero.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eachgrad.graph.probe import codes
from eachgrad.internals import tree_leaves, tree_map, tree_map_only
from eachgrad.privacy.flow.marks import (
    MIXED,
    PUBLIC,
    Marks,
    along,
    any_mixed,
    compacted,
    joined_except,
    mixed,
    public,
)
from eachgrad.privacy.flow.operation import Operation, tensors_among
from eachgrad.privacy.randomness import seeded, without_dropout

_EXTENT = re.compile("length|off|size|count|ptr|crow|ccol")
_MOST_REMEMBERED = 1024
_FEWEST_TO_GENERALISE = 3

BeforeRead = Callable[[str, list[Tensor]], None]  # Takes an operator's name, and its tensors.


class _RowDims(NamedTuple):
    """What an operator did with a row for each record: each output's dimension of rows, if any."""

    dims: list[int | None]
    constants: list[int]  # The mark of an output without rows.


class Measurements:
    """Remembers the operators that keep rows apart, so that a new batch size costs nothing."""

    def __init__(self, before_read: BeforeRead) -> None:
        self._before_read = before_read
        self._known: dict[object, _RowDims] = {}

    def marks(self, op: Operation) -> list[Marks] | None:
        """None unless the reruns show that records stay apart."""
        rows, key = _rows_of(op)
        known = self._known.get(key)
        if known is not None and rows is not None and len(known.dims) == len(op.outputs):
            return [
                public(out.ndim) | constant if dim is None else along(rows, dim, out.ndim)
                for out, dim, constant in zip(op.outputs, *known, strict=True)
            ]
        given = [*op.args, *op.kwargs.values(), *op.outputs]
        self._before_read(op.operator.name, tensors_among(given))
        found = measured(op)
        if found and rows is not None and len(np.unique(rows)) >= _FEWEST_TO_GENERALISE:
            dims = [_dimension_of(rows, marks) for marks in found]
            if dims[0] is not None and len(self._known) < _MOST_REMEMBERED:
                constants = [MIXED if marks.any() else PUBLIC for marks in found]
                self._known[key] = _RowDims(dims, constants)
        return found


def _rows_of(op: Operation) -> tuple[Marks | None, object]:
    """The one vector of marks that all marked inputs lie along, and a key that omits all sizes."""
    vectors = [marks.reshape(-1) for marks in op.marked.values()]
    regular = all(marks.size == max(marks.shape, default=1) for marks in op.marked.values())
    if not (regular and all(np.array_equal(vectors[0], vector) for vector in vectors)):
        return None, None
    tensors = [x for x in tree_leaves((op.args, op.kwargs)) if isinstance(x, Tensor)]
    if not all(
        x.layout is torch.strided and (x.is_floating_point() or x.is_complex()) for x in tensors
    ):
        return None, None  # An index, or a sparse matrix, may lead anywhere the next time.

    def outline(value: Any) -> object:
        return tuple(n > 1 for n in op.marks(value).shape) if isinstance(value, Tensor) else value

    return vectors[0], (op.operator.func, repr(tree_map(outline, (op.args, op.kwargs))))


def _dimension_of(rows: Marks, marks: Marks) -> int | None:
    for dim in range(marks.ndim):
        if np.array_equal(joined_except(marks, dim).reshape(-1), rows):
            return dim
    return None


def measured(op: Operation) -> list[Marks] | None:
    every = np.unique(np.concatenate([marks.reshape(-1) for marks in op.marked.values()]))
    owners = every[(every != PUBLIC) & ~mixed(every)]
    table = codes(max(len(owners), 1)).numpy()[:, : len(owners)]
    rerunning = cache(partial(_rerunning, op))
    responses, has_run = [np.zeros(out.shape, np.int64) for out in op.outputs], False
    for real, trial in product((False, True), range(3)):
        if real and trial < 2 and has_run:
            continue
        try:
            rerun = rerunning(real)
            before, afters = rerun(owners[:0], None), (rerun(owners[m], trial) for m in table)
            moves = [list(map(_moved, op.outputs, before, after)) for after in afters]
        except _ShapeChanged:
            return None
        except (RuntimeError, IndexError, ValueError):  # Outside the operator's domain.
            continue
        has_run = True
        for bit, moved in enumerate(moves):
            for response, change in zip(responses, moved, strict=True):
                response |= change.astype(np.int64) << bit
    own_codes = (1 << np.arange(len(table))) @ table.astype(np.int64)
    known = dict(zip([0, *own_codes.tolist()], [PUBLIC, *owners.tolist()], strict=True))
    found = [_whole_rows(_decoded(compacted(response), known)) for response in responses]
    # Where records do meet, or nothing moved, the finer detail cannot be trusted.
    return found if found[0].any() and not any_mixed(found[0]) else None


def _whole_rows(marks: Marks) -> Marks:
    """An element that happened not to move, such as a pivot, goes with the rest of its row."""
    rows = (joined_except(marks, dim) for dim in range(marks.ndim))
    return next((found for found in rows if not any_mixed(found)), marks)


def _decoded(response: Marks, known: dict[int, int]) -> Marks:
    seen, places = np.unique(response, return_inverse=True)
    marks = np.array([known.get(code, MIXED) for code in seen.tolist()], np.int64)
    return np.asarray(marks[places]).reshape(response.shape)


class _ShapeChanged(Exception):
    pass


def _moved(real: Tensor, before: Tensor, after: Tensor) -> Any:
    if not real.shape == before.shape == after.shape:
        raise _ShapeChanged
    return ((before != after) & ((before == before) | (after == after))).cpu().numpy()


def _rerunning(op: Operation, real: bool) -> Callable[[Marks, int | None], list[Tensor]]:
    """With ``real``, the stand-ins stay near the real values, which a factorisation may need."""
    extents = {id(x) for name, x in op.arguments.items() if _EXTENT.search(name)}
    generator = torch.Generator().manual_seed(0)
    stand_ins = {
        id(x): _stand_ins(x, id(x) in extents, real, generator)
        for x in tree_leaves((op.args, op.kwargs))
        if op.is_marked(x)
    }

    def rerun(changed: Marks, trial: int | None) -> list[Tensor]:
        def argument(x: Tensor) -> Tensor:
            if not op.is_marked(x):
                return x.clone() if op.operator.writes else x
            marks, (ordinary, *extremes) = op.marks(x), stand_ins[id(x)]
            values = ordinary.where(torch.as_tensor(marks != PUBLIC, device=x.device), x)
            if trial is not None:
                chosen = torch.as_tensor(np.isin(marks, changed) | mixed(marks), device=x.device)
                values = extremes[trial].where(chosen, values)
            return torch.empty_like(x).copy_(values)

        args, kwargs = tree_map_only(Tensor, argument, (op.args, op.kwargs))
        args, kwargs = without_dropout(op.operator.argument_names, args, kwargs)
        with seeded(0 if op.operator.is_random else None, op.outputs[0].device):
            result = op.operator.func(*args, **kwargs)
        if op.operator.writes:
            bound = op.operator.bound(args, kwargs)
            result = [bound[name] for name in op.operator.writes]
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

    return rerun


def _stand_ins(x: Tensor, is_extent: bool, real: bool, generator: torch.Generator) -> list[Tensor]:
    """Ordinary values, with no ties or zeros, and three ways to change them."""
    x = x.detach()
    if x.dtype == torch.bool:
        return [x, ~x, torch.ones_like(x), torch.zeros_like(x)]
    if not (x.is_floating_point() or x.is_complex()):
        # A kernel may trust its integers, so none is made up, and sizes keep their places.
        others = x.flatten().roll(1).view(x.shape), x.max().expand_as(x), x.min().expand_as(x)
        return [x] * 4 if is_extent else [x, *others]
    uniform = (0.25 + torch.rand(x.shape, generator=generator, device="cpu") / 2).to(x.device)
    if real:
        return [x, x * 1.5, x * 0.5, x * torch.nan]
    ordinary = uniform.to(x.dtype)
    return [
        ordinary,
        1.25 - ordinary.flatten().roll(1).view(x.shape),
        ordinary * -64,
        ordinary * torch.nan,
    ]

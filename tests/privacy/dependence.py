"""Which records move each element of a result, found by changing one record at a time."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch, PassLog
from eachgrad.privacy.flow.shadows import StorageEntry
from eachgrad.privacy.flow.trail import Trail


def dense_marks(trail, tensor):
    reading = trail.read(tensor)
    return np.broadcast_to(0 if reading is None else reading.marks, tensor.shape)


def outputs_of(function, x):
    torch.manual_seed(0)
    return [y for y in tree_leaves(function(x)) if isinstance(y, torch.Tensor)]


def compare_with_definition(function, x, dim):
    """How many elements depend on a record that their marks lack, and how many are falsely mixed.

    Records lie along ``dim`` of ``x``. Both counts are None if the trail says that it lost them.
    """
    records, trail, log = x.shape[dim], Trail(), PassLog()
    batch, marked = Batch(records), x.clone()
    trail.mark(marked, mk.of_rows(records, 1, dim, x.ndim), StorageEntry(batch, is_guess=False))
    with trail.following(batch, log):
        followed = outputs_of(function, marked)
    if log.gaps or log.escapes or log.arranged_by:
        is_selection_by_constants = not (log.gaps or log.escapes) and "sort" not in log.arranged_by
        if not is_selection_by_constants:
            return None, None
    usual = outputs_of(function, x.clone())
    if not all(map(same, usual, outputs_of(function, x.clone()))):
        return None, None  # It returns memory that it has not written.
    true = [np.zeros(y.shape, np.int64) for y in usual]
    for record in range(records):
        for change in (lambda v: v * 1.25 + 0.1, lambda v: v * -70, lambda v: v * torch.nan):
            other = x.clone()
            other.select(dim, record).copy_(change(x.select(dim, record)))
            try:
                results = outputs_of(function, other)
            except (RuntimeError, ValueError, IndexError):
                continue
            if [y.shape for y in results] != [y.shape for y in usual]:
                return None, None
            for marks, before, after in zip(true, usual, results, strict=True):
                marks |= moved(before, after).numpy() * mk.of_records([record])[0]
    found = [dense_marks(trail, y) for y in followed]
    pairs = list(zip(found, true, strict=True))
    missed = sum(int(((t & ~f != 0) & ~mk.mixed(f)).sum()) for f, t in pairs)
    return missed, sum(int((mk.mixed(f) & ~mk.mixed(t)).sum()) for f, t in pairs)


def moved(before, after):
    return (before != after) & ((before == before) | (after == after))


def same(first, second):
    return not moved(first, second).any()

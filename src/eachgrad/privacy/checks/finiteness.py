"""Stopping a run in which no gradient is finite, before its budget goes on noise alone."""

import math

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.kernels.gram import can_branch_on

_MOST_IN_A_ROW = 32  # If half of all records were NaN, this many would come once in 4 billion.
_MOST_UNREAD = 16  # Reading an answer waits for the device.


class FinitenessWatch:
    def __init__(self, dataset_size: int) -> None:
        self._limit = min(_MOST_IN_A_ROW, dataset_size)
        self._in_a_row: set[int] = set()
        self._unread: list[tuple[list[int], Tensor]] = []
        self._is_first = True

    def note(self, indices: list[int], norms: Tensor) -> None:
        self._unread.append((indices, (norms < math.inf).any()))
        if not (self._is_first or can_branch_on(norms) or len(self._unread) >= _MOST_UNREAD):
            return
        unread, self._unread, self._is_first = self._unread, [], False
        for records, any_finite in unread:
            self._in_a_row = set() if any_finite else self._in_a_row.union(records)
        if len(self._in_a_row) >= self._limit:
            self._in_a_row = set()
            raise EachgradError(
                f"The gradients of the last {self._limit} records were all NaN or infinite, "
                "so further steps would spend the budget on noise alone. Look for NaN in the data "
                "or the weights, a division by zero in the loss, or too high a learning rate."
            )

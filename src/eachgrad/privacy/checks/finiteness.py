"""Stopping a run in which no gradient is finite, before its budget goes on noise alone."""

import math
from collections import deque

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.kernels.waiting import PendingFlag

_MOST_IN_A_ROW = 32  # If half of all records were NaN, this many would come once in 4 billion.
_MOST_UNREAD = 16  # By then, the device has long given the oldest answer.


class FinitenessWatch:
    def __init__(self, dataset_size: int, unit: str) -> None:
        self._limit, self._unit = min(_MOST_IN_A_ROW, dataset_size), unit
        self._in_a_row: set[int] = set()
        self._unread: deque[tuple[list[int], PendingFlag]] = deque()
        self._is_first = True

    def note(self, indices: list[int], norms: Tensor) -> None:
        self._unread.append((indices, PendingFlag((norms < math.inf).any())))
        if self._is_first or self._unread[0][1].is_at_hand or len(self._unread) > _MOST_UNREAD:
            records, any_finite = self._unread.popleft()
            self._in_a_row = set() if any_finite else self._in_a_row.union(records)
        self._is_first = False
        if len(self._in_a_row) >= self._limit:
            self._in_a_row = set()
            raise EachgradError(
                f"The gradients of the last {self._limit} {self._unit} were all NaN or infinite, "
                "so further steps would spend the budget on noise alone. Look for NaN in the data "
                "or the weights, a division by zero in the loss, or too high a learning rate."
            )

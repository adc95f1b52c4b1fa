"""The user's ``batch_losses``, as the program that a run follows and repeats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.privacy import refusals
from eachgrad.privacy.data.transfer import to_device
from eachgrad.privacy.processes import Processes


@dataclass(frozen=True)
class BatchLosses:
    function: Callable[[Any], Tensor]
    processes: Processes
    device: torch.device
    most_records: int

    @property
    def description(self) -> str:
        return f"batch_losses ({refusals.definition(self.function)})"

    def variants(self) -> Iterator[Callable[[Any, int], Tensor]]:
        yield self._row_losses

    def _row_losses(self, batch: Any, rows: int) -> Tensor:
        losses = self.processes.losses(self.function, to_device(batch, self.device))
        if not isinstance(losses, Tensor) or losses.shape != (rows,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise InvalidArgument(
                f"batch_losses must return one loss for each row of the batch, shape [{rows}], but "
                f'returned {found}. Use eachgrad.per_record(criterion), or reduction="none" and '
                "reduce every dimension but the batch's. An item gives several rows only with "
                "user_ids, and as a list of dicts or tuples."
            )
        return losses

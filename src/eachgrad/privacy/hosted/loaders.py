"""Reading a framework's training loader, and the blank one that takes its place."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.containers import leaves, tensors_in
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.extremes import copied
from eachgrad.privacy.hosted.withheld import Withheld
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.trainer.public_batches import shares_records

BATCH = Withheld("a training batch")
_COPIES = 3


@dataclass
class BlankBatches:
    """What the framework's loop counts. The run draws the real batches, which it never sees."""

    dataset: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Withheld]:
        return repeat(BATCH, self.length)

    def state_dict(self) -> dict[str, Any]:
        """Poisson batches are independent, so there is no place in the epoch to come back to."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class Cutting:
    """How a collated batch is cut into its records."""

    rows: int | None  # A record's, on dimension 0 of every tensor. None if they lie otherwise.
    is_single: bool = False  # Whether a pass has one record, so that none need be cut.

    @classmethod
    def of(cls, records: Records) -> "Cutting":
        """From one record and from copies of it: a real batch's sizes might agree by chance."""
        collate = records.collate_fn or default_collate
        with seeded(0):
            row = records.first_rows()[0]
            one, some = (leaves(collate([copied(row) for _ in range(n)])) for n in (1, _COPIES))
        for rows in {1, len(row) if type(row) is list else 1}:  # A list may be an image's crops.
            are_rows = _lengths(one) == {rows} and _lengths(some) == {rows * _COPIES}
            if are_rows and len(one) == len(some):
                return cls(rows)
        return cls(None)

    def count(self, batch: Any) -> int:
        if self.rows is None or (self.is_single and self.rows > 1):
            return 1
        lengths = _lengths(leaves(batch))
        if len(lengths) == 1 and min(lengths) and not min(lengths) % self.rows:
            return min(lengths) // self.rows
        if self.is_single:
            return 1
        shapes = [list(tensor.shape) for tensor in tensors_in(batch)]
        raise InvalidArgument(
            f"A batch's tensors have shapes {shapes}, so it cannot be cut into records of "
            f"{self.rows} rows each. Pass privacy=dict(micro_batch=1)."
        )


def _lengths(values: list[Any]) -> set[int]:
    """Zero for a tensor that cannot be cut."""
    tensors = (x for x in values if isinstance(x, Tensor))
    return {len(x) if x.ndim and x.layout is torch.strided else 0 for x in tensors}


def require_loader(name: str, loader: object) -> None:
    if not isinstance(loader, DataLoader):
        raise InvalidArgument(
            f"{name} is a {type(loader).__name__}, but a private run samples one dataset itself. "
            "Give one DataLoader, of a ConcatDataset if you have several."
        )


def require_held_out(name: str, evaluated: Any, trained: Any) -> None:
    """Metrics on the training records would be raw training values."""
    if evaluated is not None and shares_records(evaluated, trained):
        raise InvalidArgument(
            f"{name} holds training records, so its metrics would be logged with no noise, and ε "
            "would not cover them. Evaluate on other records."
        )

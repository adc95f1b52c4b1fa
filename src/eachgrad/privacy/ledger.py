"""The count of steps that have been charged to the privacy budget."""

import uuid
from collections.abc import Mapping


class Ledger:
    """Steps by the trainer that took them, so that merging two histories counts each step once.

    Loading an earlier checkpoint of this run forgets nothing. Loading another run's checkpoint
    adds its steps to those taken here, since both have been released.
    """

    def __init__(self, own: str | None = None) -> None:
        self.entries: dict[str, int] = {}
        self._own = own or uuid.uuid4().hex  # The ranks of one run share it.

    @property
    def total(self) -> int:
        return sum(self.entries.values())

    def charge(self) -> None:
        self.entries[self._own] = self.entries.get(self._own, 0) + 1

    def merge(self, entries: Mapping[str, int]) -> None:
        for trainer, steps in entries.items():
            self.entries[trainer] = max(steps, self.entries.get(trainer, 0))

"""The steps that have been charged to the privacy budget."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eachgrad.privacy.accounting import Phase, checked_phase, composed_epsilon


class Ledger:
    """Steps by the run that took them, so that merging two histories counts each step once.

    Loading an earlier checkpoint of this run forgets nothing. Loading another run's checkpoint
    adds its steps to those taken here, since both have been released.
    """

    def __init__(self, own: str | None = None) -> None:
        self.own = own or uuid.uuid4().hex  # The ranks of one run share it.
        self._runs: dict[str, list[Phase]] = {}
        self._steps = 0  # Each step asks for it, and a schedule's history grows with every step.

    @property
    def history(self) -> list[Phase]:
        return [phase for run in self._runs.values() for phase in run]

    @property
    def steps(self) -> int:
        return self._steps

    def charge(self, event: Phase) -> None:
        run = self._runs.setdefault(self.own, [])
        self._steps += event.steps
        if run and run[-1]._replace(steps=event.steps) == event:
            event = event._replace(steps=event.steps + run.pop().steps)
        run.append(event)

    def epsilon(self, delta: float) -> float:
        """An upper bound on the ε of the steps so far."""
        return composed_epsilon(self.history, delta)

    def entries(self) -> dict[str, list[tuple[Any, ...]]]:
        """Each run's (noise multiplier, sample rate, steps), as plain data."""
        return {name: [tuple(phase) for phase in run] for name, run in self._runs.items()}

    def merge(self, entries: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        """Add the steps that this ledger has not seen. Bad entries change nothing."""
        checked = {name: [checked_phase(*phase) for phase in run] for name, run in entries.items()}
        for name, run in checked.items():
            self._runs[name] = max(self._runs.get(name, []), run, key=_steps)
        self._steps = _steps(self.history)


def _steps(phases: Iterable[Phase]) -> int:
    return sum(phase.steps for phase in phases)

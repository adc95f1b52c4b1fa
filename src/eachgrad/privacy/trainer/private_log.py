"""The training curve, worked out from what each step has released. It is all covered by ε."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.mechanism.tally import LEVELS, Released

LogEntry = dict[str, float]
Sink = str | os.PathLike[str] | Callable[[LogEntry], object] | bool | None

_DECAY = 0.95  # Of the running sums that show which levels hold records.
# In deviations. A false level far above the losses would swamp them; one next to them adds little.
_SURE, _LIKELY = 6.0, 2.0


class PrivateLog:
    def __init__(self, sink: Sink, writes: bool) -> None:
        self.is_on = sink is not None and sink is not False
        self.latest: LogEntry = {}
        self._write: Callable[[LogEntry], object] | None = None
        if isinstance(sink, str | os.PathLike):
            self._path, self._write = Path(sink).absolute(), self._append
            if writes and (self._path.is_dir() or not self._path.parent.is_dir()):
                raise InvalidArgument(
                    f"Cannot write log={sink}. Name a file in a folder that exists."
                )
            if writes:
                self._path.touch()
        elif callable(sink):
            self._write = sink
        elif not isinstance(sink, bool | None):
            raise InvalidArgument(f"log must be a path, a function or True, not {sink!r}.")
        self._write = self._write if writes else None
        self.forget()

    def forget(self) -> None:
        self.latest = {}
        self._sums: Tensor | float = 0.0
        self._variance = 0.0

    def note(self, step: int, bound: float, released: Released | None) -> None:
        self.latest = {"step": step}
        if released is None:
            return
        if released.losses is not None and (
            held := self._held(released.losses, released.deviation)
        ):
            shares = released.losses.tolist()
            self.latest["loss"] = math.fsum(LEVELS[n] * shares[n] for n in held)
        self.latest |= {"clipped": min(max(1 - released.unclipped, 0.0), 1.0), "max_norm": bound}

    def write(self) -> None:
        if self._write is not None:
            self._write(dict(self.latest))

    def _append(self, entry: LogEntry) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def _held(self, shares: Tensor, deviation: float) -> range:
        """The levels from zero to the furthest that stand out of the noise, if any does."""
        self._sums = sums = _DECAY * self._sums + shares
        self._variance = _DECAY**2 * self._variance + deviation**2
        sure, likely = (
            ((sums > k * math.sqrt(self._variance)) | (shares > (k + 1) * deviation)).tolist()
            for k in (_SURE, _LIKELY)
        )
        if not (found := [n for n, is_sure in enumerate(sure) if is_sure]):
            return range(0)
        zero = LEVELS.index(0)
        first, last = min(found[0], zero), max(found[-1], zero)
        while first > 0 and likely[first - 1]:
            first -= 1
        while last + 1 < len(LEVELS) and likely[last + 1]:
            last += 1
        return range(first, last + 1)

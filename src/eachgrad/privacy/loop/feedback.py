"""Raw values of earlier batches must not steer later steps: no noise covers that.

Python's numbers carry no marks. So a number is refused if it has changed and the user's source
leads to it from a raw value, and a ``ReduceLROnPlateau`` if its metric equals the training loss.
"""

import gc
import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from eachgrad.errors import SamplesInteract
from eachgrad.privacy.flow.places import SourceLine, quoted
from eachgrad.privacy.loop import holders, python_values
from eachgrad.privacy.loop.tape import Tape, TapedCall
from eachgrad.privacy.loop.watch import LoopWatch
from eachgrad.privacy.mechanism import Mechanism

_MOST_LOSSES = 2**16
_REMEDY = (
    "No noise covers that, so ε would not hold. Follow a schedule that ignores the data, or a "
    "metric on public data."
)


class Feedback:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._first: dict[object, object] = {}
        self._plateaus: list[ReduceLROnPlateau] | None = None  # Those yet to get a metric.
        self._losses: list[tuple[Tensor, int]] = []

    def check(
        self,
        tape: Tape,
        numbers: dict[TapedCall, set[Any]],
        watch: LoopWatch,
        scale: Tensor | None,
        mechanism: Mechanism,
    ) -> None:
        """Call it for each piece, before anything of it is released."""
        if not mechanism.noise.multiplier:
            return
        self._check_plateaus(mechanism.sampler.size)
        if tape.loss is not None and self._plateaus != []:
            self._losses.append((tape.loss / (1 if scale is None else scale), tape.records))
        for group in self._optimizer.param_groups:
            for name, value in group.items():
                reading = watch.read(value) if isinstance(value, Tensor) else None
                if reading is not None and not reading.entry.is_guess:
                    raise SamplesInteract(f"The optimiser's {name} follows the data. {_REMEDY}")
        settings, lines = self._changed(numbers, mechanism)
        # A framework's source reuses names too freely to be searched for a learning rate.
        own = {line for line in watch.reads if "-packages" not in line[0]}
        reads = frozenset(watch.reads if lines else own)
        if not (reads and (settings or lines)):
            return
        flows = holders.flows(reads, python_values.tensor_lines(tape))
        for read in sorted(reads):
            fields = settings if read in own else []
            uses = [f"the optimiser's {x}" for x in fields if flows.reaches_field(read, x)]
            uses += [f"the loss at {quoted(x)}" for x in lines if flows.reaches_line(read, x)]
            if uses:
                raise SamplesInteract(
                    f"The loop reads a raw value of the batch at {quoted(read)}, and passes it on "
                    f"to {uses[0]} in later steps. {_REMEDY}"
                )

    def _changed(
        self, numbers: dict[TapedCall, set[Any]], mechanism: Mechanism
    ) -> tuple[list[str], list[SourceLine]]:
        """The settings, and the lines of the loss, whose numbers are not as they first were."""
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        settings = {
            "lr": [rate for rate in rates if not isinstance(rate, Tensor)],
            "noise_multiplier": mechanism.noise.multiplier,
            "max_grad_norm": mechanism.clipper.bound,
        }
        lines: dict[SourceLine, set[Any]] = {}
        for call, free in numbers.items():
            lines.setdefault(call.line, set()).update(free)
        self._first = first = self._first or {**settings, **lines}  # type: ignore[dict-item]
        return (
            [name for name, value in settings.items() if value != first[name]],
            [line for line, free in lines.items() if free != first.get(line)],
        )

    def _check_plateaus(self, dataset_size: int) -> None:
        """Only a scheduler's first metric is compared, so that a match by chance is rare."""
        if self._plateaus is None and self._losses:
            self._plateaus = _plateaus_of(self._optimizer)
        waiting = [plateau for plateau in self._plateaus or () if not plateau.last_epoch]
        for plateau in self._plateaus or ():
            if plateau.last_epoch and _is_summary(plateau.best, self._losses, dataset_size):
                raise SamplesInteract(
                    f"ReduceLROnPlateau was stepped on the raw training loss. {_REMEDY}"
                )
        if self._plateaus is not None:
            self._plateaus = waiting if len(self._losses) < _MOST_LOSSES else []
            self._losses = self._losses if self._plateaus else []


def _plateaus_of(optimizer: Optimizer) -> list[ReduceLROnPlateau]:
    """An optimiser does not know its schedulers, and this kind leaves no trace on it."""
    kinds = ReduceLROnPlateau, *ReduceLROnPlateau.__subclasses__()
    found: list[Any] = [x for x in gc.get_referrers(*kinds) if type(x) in kinds]
    drives = ((x, getattr(x, "optimizer", None)) for x in found)
    return [x for x, its in drives if getattr(its, "param_groups", 0) is optimizer.param_groups]


def _is_summary(metric: float, pieces: list[tuple[Tensor, int]], dataset_size: int) -> bool:
    """Whether it is the last of the losses, or their sum or mean, by batch or by record."""
    losses, sizes = np.array([(float(loss), records) for loss, records in pieces]).T
    totals = np.nansum(losses), np.nansum(losses * sizes)
    counts = {1, len(losses), max(sizes.sum(), 1), dataset_size}
    summaries = [losses[-1], *(total / count for total in totals for count in counts)]
    return 0 < abs(metric) < math.inf and bool(np.isclose(summaries, metric, 1e-6, 0).any())

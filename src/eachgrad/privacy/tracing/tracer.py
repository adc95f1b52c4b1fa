"""What a run knows of its compiled passes, and what it tells the user."""

import logging
from collections import Counter

from torch import nn

from eachgrad import internals
from eachgrad.kernels.cpu.pages import HeldHeap
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.tracing.known import KnownPasses
from eachgrad.privacy.tracing.programs import CompiledPrograms

_LOG = logging.getLogger("eachgrad")


def is_compiled(model: nn.Module) -> bool:
    """Whether the user has given it, or a part of it, to ``torch.compile``."""
    return any(map(internals.is_compiled, model.modules()))


class Tracer:
    def __init__(self, processes: Processes) -> None:
        self.is_asked_for = False
        self.compiled_passes = 0
        self.known, self.heap = KnownPasses(), HeldHeap()
        self.programs, self.output_programs = CompiledPrograms(), CompiledPrograms()
        self._reasons: Counter[str] = Counter()
        self._processes, self._has_failed = processes, False

    def is_on(self) -> bool:
        processes = self._processes
        if self._has_failed or not (self.is_asked_for or is_compiled(processes.model)):
            return False
        if processes.shards_gradients or processes.shares_batches:
            self.fail("the model is sharded over several ranks")
        return not self._has_failed

    def note(self, reason: str) -> None:
        """Some reasons hold only the first time, as when an operator's marks are measured."""
        self._reasons[reason] += 1
        if self._reasons[reason] == 2:
            _LOG.warning("eachgrad: the private step runs eagerly, because %s.", reason)

    def has_said(self, reason: str) -> bool:
        return self._reasons[reason] >= 2

    def fail(self, reason: str, error: Exception | None = None) -> None:
        if error is not None:
            _LOG.info("eachgrad: compiled code failed.", exc_info=error)
            cause = getattr(error, "inner_exception", error)
            first_line = str(cause).strip().partition("\n")[0]
            reason += f" ({type(cause).__name__}: {first_line})"
        self._has_failed, self.known, self.heap = True, KnownPasses(), HeldHeap()
        _LOG.warning("eachgrad: the private step runs eagerly from now on, because %s.", reason)

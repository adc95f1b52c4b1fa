"""What a trainer's report must carry beyond its own steps: earlier runs, and caveats."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.accounting.ledger import Ledger
from eachgrad.privacy.report import Report, versions

ReportSource = Report | str | os.PathLike[str]


def including(report: Report, others: Iterable[Report]) -> Report:
    """The report of weights that may also have come from these other runs."""
    for other in others:
        own, earlier = Ledger(), Ledger()
        for runs in (report.runs, other.runs):
            own.merge(runs)
        more = {name: run for name, run in own.entries().items() if run != report.runs.get(name)}
        for runs in (report.previous, other.previous, more):
            earlier.merge(runs)
        caveats = report.caveats | other.caveats
        report = replace(report, previous=earlier.entries(), caveats=caveats)
    return report


class History:
    """It only grows. Runs have ids, so one that is named twice is charged once."""

    def __init__(
        self, previous: ReportSource | Iterable[ReportSource] | None, unit: str, seed: int | None
    ) -> None:
        self.earlier, self.caveats, self._unit = Ledger(), set[str](), unit
        self._seed = seed
        if seed is not None:
            self.caveats.add("seed")
        several = isinstance(previous, Iterable) and not isinstance(previous, str | Mapping)
        sources: Any = previous if several else [] if previous is None else [previous]
        for source in sources:
            if not isinstance(source, Report | str | os.PathLike):
                raise InvalidArgument(
                    "previous takes reports, or the paths of reports or checkpoints, not a "
                    f"{type(source).__name__}. Pass the earlier trainer's report()."
                )
            report = source if isinstance(source, Report) else Report.load(source)
            if report.unit != unit:
                raise InvalidArgument(
                    f"A previous run protects {report.unit} and this one {unit}, so their ε cannot "
                    "be added up. Give both the same user_ids, or neither."
                )
            self.inherit(report)
            self.earlier.merge(report.runs)

    def inherit(self, report: Report) -> None:
        """All but its own steps."""
        self.earlier.merge(report.previous)
        self.caveats |= report.caveats

    @property
    def seed(self) -> int | str | None:
        """A later stage with the same seed must not draw the same noise again."""
        steps = self.earlier.steps
        return f"{self._seed} after {steps}" if self._seed is not None and steps else self._seed

    def report(self, ledger: Ledger, settings: Mapping[str, Any]) -> Report:
        runs, previous = ledger.entries(), self.earlier.entries()
        caveats, delta = frozenset(self.caveats), settings["delta"]
        return Report(self._unit, runs, previous, delta, settings, caveats, dict(versions()))

"""A run's privacy statement. It holds only settings and counts of steps, which are public."""

import json
import math
import os
import platform
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from eachgrad import arguments
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.files import replacing
from eachgrad.privacy import checkpoint
from eachgrad.privacy.accounting.ledger import Ledger
from eachgrad.privacy.report import statement

_FORMAT, _VERSION = "eachgrad.privacy.Report", 1
_TRAINER, _DROP_IN = "eachgrad.PrivateTrainer", "eachgrad.compat.opacus.PrivacyEngine"
_DELTAS = (1e-5, 1e-6, 1e-7, 1e-9)
_MOST_BYTES = 1 << 26
SIZES = {"len(dataset)": "records", "the number of people": "people"}

Runs = Mapping[str, list[tuple[Any, ...]]]


@dataclass(frozen=True, repr=False)
class Report:
    """What a run guarantees. ``print`` gives the statement, as a page of plain text."""

    unit: str
    """``"records"`` or ``"people"``."""
    runs: Runs
    """By each process's id, what it was charged: (noise multiplier, sample rate, count)."""
    previous: Runs = field(default_factory=dict)
    """The same for the earlier runs that ε includes."""
    delta: float | None = None
    """The run's δ. The Opacus drop-in has none."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's arguments that bear on privacy."""
    caveats: frozenset[str] = frozenset()
    """Those of ``"seed"``, ``"raw values"``, ``"whitened"``, ``"unrecorded"`` that any run has."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the software that trained."""

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the ε of all the runs together, at their δ or another."""
        ledger = Ledger()
        ledger.merge(self.previous)
        ledger.merge(self.runs)
        return ledger.epsilon(
            arguments.probability("delta", self.delta if delta is None else delta)
        )

    def _epsilons(self) -> dict[float, float]:
        size = next((self.settings[key] for key in SIZES if key in self.settings), 1)
        others = (delta for delta in _DELTAS if delta * size < 1)
        return {delta: self.epsilon(delta) for delta in filter(None, (self.delta, *others))}

    def _sections(self) -> dict[str, list[str]]:
        given = self.unit, self.settings, self.caveats, self.versions
        phases = [phase for run in self.runs.values() for phase in run]
        earlier = len(self.previous.keys() - self.runs.keys())
        return statement.sections(self._epsilons(), phases, earlier, *given)

    def __str__(self) -> str:
        return statement.page(self._sections())

    __repr__ = __str__  # For notebooks.

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain data, from which ε follows."""
        plain = vars(self) | {"caveats": sorted(self.caveats)}
        return {"format": _FORMAT, "version": _VERSION, **json.loads(json.dumps(plain))}

    def to_json(self) -> str:
        """Return the fields, with ε at each δ and the statement. An infinite ε is ``null``."""
        epsilons = [
            {"delta": delta, "epsilon": epsilon if math.isfinite(epsilon) else None}
            for delta, epsilon in self._epsilons().items()
        ]
        contents = self.to_dict() | {"guarantees": epsilons, "statement": self._sections()}
        return json.dumps(contents, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``to_json``, whole or not at all."""
        text = self.to_json() + "\n"
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved report, or that of a checkpoint of the trainer or the Opacus drop-in."""
        if zipfile.is_zipfile(path):
            return cls.from_dict(checkpoint.read(path, "meta"), path)
        with Path(path).open("rb") as file:
            data = file.read(_MOST_BYTES)
        try:
            contents = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise EachgradError(
                f"Cannot load {path}: it is neither a whole checkpoint nor JSON ({error}). Use a "
                "file that trainer.save or Report.save wrote."
            ) from None
        return cls.from_dict(contents, path)

    @classmethod
    def from_dict(cls, contents: Any, source: object = "the report") -> Self:
        """From ``to_dict``, or from a checkpoint's contents. ``source`` is for error messages."""
        try:
            fields = _fields(contents, str(source))
            if isinstance(fields, dict) and fields.get("format") == _FORMAT:
                arguments.count("version", fields["version"])
            checkpoint.check_format(str(source), fields, _FORMAT, _VERSION)
        except (AttributeError, KeyError, TypeError, ZeroDivisionError, InvalidArgument) as error:
            raise _damaged(source, error) from None
        try:
            return cls._checked(fields)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise _damaged(source, error) from None

    @classmethod
    def _checked(cls, fields: Mapping[str, Any]) -> Self:
        unit, delta, settings = fields["unit"], fields["delta"], dict(fields["settings"].items())
        if unit not in SIZES.values() or not set(fields["caveats"]) <= statement.CAVEATS.keys():
            raise ValueError("the unit or a caveat is not known")
        for key in settings.keys() & {*SIZES, "bands"}:
            arguments.count(key, settings[key])
        runs, previous = Ledger(), Ledger()
        runs.merge(fields["runs"])
        previous.merge(fields["previous"])
        report = cls(
            unit,
            runs.entries(),
            previous.entries(),
            None if delta is None else arguments.probability("delta", delta),
            settings,
            frozenset(fields["caveats"]),
            dict(fields["versions"].items()),
        )
        for stated in fields.get("guarantees", [])[:1]:
            epsilon = math.inf if stated["epsilon"] is None else stated["epsilon"]
            if not math.isclose(report.epsilon(stated["delta"]), epsilon, rel_tol=0.01):
                raise ValueError("its ε is not that of its steps")
        return report


def _damaged(source: object, error: Exception) -> EachgradError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return EachgradError(
        f"Cannot load {source}: its fields are damaged ({cause}). Use another copy."
    )


def _fields(contents: Any, source: str) -> Any:
    """Files from before reports were saved give what they have."""
    header = contents.get("eachgrad", contents) if isinstance(contents, dict) else {}
    kind = header.get("format")
    if kind == _TRAINER:
        checkpoint.check_format(source, header, _TRAINER, 2)
        if header["version"] > 1:
            return header["report"]
    bare = Report("records", {}, caveats=frozenset({"unrecorded"})).to_dict()
    if kind == _DROP_IN:
        checkpoint.check_format(source, header, _DROP_IN, 1)
        runs = contents["privacy_accountant_state_dict"]["runs"]
        return header.get("report") or bare | {"runs": runs}
    if kind != _TRAINER:
        return contents
    settings = header["settings"]
    step = settings["noise_multiplier"], settings["batch_size"] / settings["len(dataset)"]
    runs = {name: [(*step, count)] for name, count in header["ledger"].items()}
    return bare | {"runs": runs, "delta": settings["delta"], "settings": settings}


@cache
def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in ("eachgrad", "torch", "dp-accounting", "cryptography"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # It runs from a copy of its source.
            found[name] = "unknown"
    return found

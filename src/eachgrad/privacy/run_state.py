"""Everything about a run that a trainer's checkpoint holds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy import checkpoint
from eachgrad.privacy.ledger import Ledger

_FORMAT = "eachgrad.PrivateTrainer"
_VERSION = 1
_FIELDS = {"settings": dict, "steps_taken": int, "ledger": dict, "mask": dict, "classes": dict}


@dataclass
class RunState:
    """Neither the key nor the seed is part of it."""

    settings: dict[str, object]
    parts: dict[str, checkpoint.Stateful]
    ledger: Ledger = field(default_factory=Ledger)
    steps_taken: int = 0  # By the present weights. After a rollback the ledger holds more.
    mask: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        for name in states.keys() & {"optimizer", "scheduler"}:
            states[name] = checkpoint.plain(states[name])
        contents = {
            "format": _FORMAT,
            "version": _VERSION,
            "settings": self.settings,
            "steps_taken": self.steps_taken,
            "ledger": self.ledger.entries,
            "mask": self.mask,
            "classes": self._classes(),
        }
        checkpoint.write(path, contents | states)

    def load(self, path: str | os.PathLike[str], parameters: Mapping[str, Tensor]) -> None:
        contents = checkpoint.read(path)
        checkpoint.check_format(path, contents, _FORMAT, _VERSION)
        if not _well_formed(contents):
            raise EachgradError(f"Cannot load {path}: its fields are damaged. Use another copy.")
        saved, here = contents["settings"] | contents["classes"], self.settings | self._classes()
        differences = [
            f"{name} is {saved.get(name)} in the file and {here.get(name)} here"
            for name in saved | here
            if saved.get(name) != here.get(name)
        ]
        if differences:
            raise EachgradError(
                f"Cannot load {path}: it was saved with other settings ({'; '.join(differences)}). "
                "Build the trainer as it was built then, so that ε stays true."
            )
        with checkpoint.all_or_nothing(path, self.parts):
            for name, part in self.parts.items():
                part.load_state_dict(contents[name])
            mask = {
                name: keep.view(parameters[name].shape).to(parameters[name].device)
                for name, keep in contents["mask"].items()
            }
        self.ledger.merge(contents["ledger"])
        self.steps_taken, self.mask = contents["steps_taken"], mask

    def _classes(self) -> dict[str, str]:
        """One optimiser would take another's state without complaint, and fail at the next step."""
        return {name: type(part).__name__ for name, part in self.parts.items() if name != "model"}


def _well_formed(contents: dict[str, Any]) -> bool:
    if not all(isinstance(contents.get(name), kind) for name, kind in _FIELDS.items()):
        return False
    charged = contents["ledger"].values()
    counts = all(isinstance(steps, int) and steps >= 0 for steps in charged)
    return counts and bool(0 <= contents["steps_taken"] <= sum(charged))

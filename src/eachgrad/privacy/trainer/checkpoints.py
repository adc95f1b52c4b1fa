"""The trainer's checkpoint. The key, the seed and past noise are no part of it."""

import os
from collections.abc import Mapping
from typing import Any

from eachgrad.errors import EachgradError
from eachgrad.gradients.whitening import Whitener
from eachgrad.privacy import checkpoint
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.mechanism import Mechanism, PoissonSampler
from eachgrad.privacy.mechanism.budget import Budget
from eachgrad.privacy.report import Report
from eachgrad.privacy.report.history import History
from eachgrad.privacy.run import Run
from eachgrad.privacy.trainer.frozen import FrozenWeights

_FORMAT = "eachgrad.PrivateTrainer"
_VERSION = 2  # Version 1 leaves no frozen weight out, and has no report, bound or whitening.
_FIELDS = {"settings": dict, "steps_taken": int, "ledger": dict, "mask": dict, "classes": dict}


class TrainerCheckpoint:
    """A file loads only under the same settings, so its ledger needs only each run's count."""

    def __init__(
        self,
        budget: Budget,
        mechanism: Mechanism,
        records: Records,
        parts: Mapping[str, Any],
        history: History,
    ) -> None:
        self._history = history
        self.parts = {name: part for name, part in parts.items() if part is not None}
        # Those that a framework around the trainer does not know of.
        self._own_parts = {name: self.parts[name] for name in self.parts.keys() & {"average"}}
        self.settings: dict[str, object] = {  # Under the names that the trainer takes.
            **records.settings(),
            "batch_size": budget.batch_size,
            "steps": budget.steps,
            "noise_multiplier": budget.noise_multiplier,
            "delta": budget.delta,
            "clipping": mechanism.clipper.kind,
            "max_norm": mechanism.clipper.layer_bounds or mechanism.clipper.bound,
            "sparsity": mechanism.sparsifier.final_share,
            "mask_every": mechanism.sparsifier.every,
            "views": records.views,
        }
        if type(mechanism.sampler) is not PoissonSampler:  # Its steps are charged otherwise.
            self.settings["sampler"] = type(mechanism.sampler).__name__
        if budget.bands > 1:
            self.settings["bands"] = budget.bands
        if (adaptation := mechanism.clipper.adaptation) is not None:
            self.settings["clip_quantile"] = adaptation.quantile
        if (whitening := mechanism.whitening) is not None:
            self.settings["whiten"] = {
                name: getattr(whitening, name) for name in ("damping", "every", "block")
            }

    def report(self, run: Run) -> Report:
        return self._history.report(run.ledger, self.settings | {"log": run.mechanism.logs})

    def save(self, path: str | os.PathLike[str], run: Run, frozen: FrozenWeights | None) -> None:
        with run.processes.whole_states(self.parts):
            contents = self._state(run, self.parts)
            contents["frozen"] = {} if frozen is None else frozen.leave_out(contents)
            checkpoint.write(path, contents)

    def own_state(self, run: Run) -> dict[str, Any]:
        with run.processes.whole_states(self._own_parts):
            return self._state(run, self._own_parts)

    def _state(self, run: Run, parts: Mapping[str, Any]) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in parts.items()}
        for name in states.keys() & {"optimizer", "scheduler"}:
            states[name] = checkpoint.plain(states[name])
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "settings": self.settings,
            "steps_taken": run.steps_taken,
            "ledger": {
                name: sum(steps for *_, steps in phases)
                for name, phases in run.ledger.entries().items()
            },
            "report": self.report(run).to_dict(),
            "bound": run.mechanism.clipper.bound,
            "mask": run.mask,
            "whitening": run.whitener.state(),
            "classes": _classes(parts),
            **states,
        }

    def load(self, path: str | os.PathLike[str], run: Run, frozen: FrozenWeights) -> None:
        run.processes.check_same_checkpoint(path)
        with run.processes.whole_states(self.parts):
            self._restore(path, checkpoint.read(path), run, self.parts, frozen)

    def load_own_state(self, state: Mapping[str, Any], run: Run) -> None:
        with run.processes.whole_states(self._own_parts):
            self._restore("the state", state, run, self._own_parts)

    def _restore(
        self,
        path: str | os.PathLike[str],
        contents: Any,
        run: Run,
        parts: Mapping[str, Any],
        frozen: FrozenWeights | None = None,
    ) -> None:
        checkpoint.check_format(path, contents, _FORMAT, _VERSION)
        if not _well_formed(contents):
            raise EachgradError(f"Cannot load {path}: its fields are damaged. Use another copy.")
        saved, here = contents["settings"] | contents["classes"], self.settings | _classes(parts)
        if frozen is None:
            saved = {key: x for key, x in saved.items() if key not in ("optimizer", "scheduler")}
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
        report = Report.from_dict(contents, path)
        if frozen is not None:
            frozen.put_back(path, contents.get("frozen", {}), contents)
        parameters = dict(run.model.named_parameters())
        with checkpoint.all_or_nothing(path, parts):
            for name, part in parts.items():
                part.load_state_dict(contents[name])
            mask = {
                name: keep.view(parameters[name].shape).to(parameters[name].device)
                for name, keep in contents["mask"].items()
            }
            whitener = Whitener.from_state(contents.get("whitening", {}), parameters)
            bound = contents["bound"] if run.mechanism.clipper.adaptation else None
            mechanism = run.mechanism if bound is None else run.mechanism.bounded_by(bound)
        step, counts = mechanism.event(1), contents["ledger"].items()
        run.ledger.merge({name: [step._replace(steps=count)] for name, count in counts})
        self._history.inherit(report)
        run.mechanism = mechanism
        run.steps_taken, run.mask, run.whitener = contents["steps_taken"], mask, whitener
        run.renew_key(self._history.seed)


def _classes(parts: Mapping[str, Any]) -> dict[str, str]:
    """One optimiser would take another's state without complaint, and fail at the next step."""
    return {name: type(part).__name__ for name, part in parts.items() if name != "model"}


def _well_formed(contents: dict[str, Any]) -> bool:
    if not all(isinstance(contents.get(name), kind) for name, kind in _FIELDS.items()):
        return False
    frozen = contents.get("frozen", {})
    if not isinstance(frozen, dict) or not all(
        part in ("model", "average") and isinstance(keys, dict) and part in contents
        for part, keys in frozen.items()
    ):
        return False
    charged = contents["ledger"].values()
    counts = all(isinstance(steps, int) and steps >= 0 for steps in charged)
    bands = contents["settings"].get("bands", 1)  # With several, the ledger counts their rounds.
    return (
        counts and isinstance(bands, int) and 0 <= contents["steps_taken"] <= bands * sum(charged)
    )

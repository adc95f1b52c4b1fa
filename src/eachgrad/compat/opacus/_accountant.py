"""The history of steps, which may differ in noise and in rate."""

import uuid
from typing import Any

from eachgrad.errors import InvalidArgument
from eachgrad.privacy import arguments
from eachgrad.privacy.accounting import Phase, composed_epsilon


class Accountant:
    """Keeps each engine's steps apart, so that merging a checkpoint counts every step once."""

    def __init__(self, mechanism: str) -> None:
        if mechanism not in ("prv", "rdp"):
            raise InvalidArgument(
                f'accountant must be "prv" or "rdp", not {mechanism!r}. ("gdp" can understate ε.)'
            )
        self._mechanism = mechanism
        self._own = uuid.uuid4().hex
        self._runs: dict[str, list[Phase]] = {}

    def __len__(self) -> int:
        return sum(map(_steps, self._runs.values()))

    def mechanism(self) -> str:
        return self._mechanism

    @property
    def history(self) -> list[Phase]:
        """(noise multiplier, sample rate, steps) for each run of like steps."""
        return [phase for run in self._runs.values() for phase in run]

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        run = self._runs.setdefault(self._own, [])
        earlier = run.pop().steps if run and run[-1][:2] == (noise_multiplier, sample_rate) else 0
        run.append(Phase(noise_multiplier, sample_rate, earlier + 1))

    def get_epsilon(self, delta: float) -> float:
        return self.epsilon_after([], delta)

    def epsilon_after(self, more: list[Phase], delta: float) -> float:
        return composed_epsilon(self.history + more, delta, renyi=self._mechanism == "rdp")

    def state_dict(self) -> dict[str, Any]:
        return {
            "mechanism": self._mechanism,
            "history": [tuple(phase) for phase in self.history],
            "runs": {name: [tuple(phase) for phase in run] for name, run in self._runs.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add the steps that this accountant has not seen. Opacus's own state has one run."""
        runs = state_dict.get("runs") or {f"opacus {state_dict['history']}": state_dict["history"]}
        checked = {name: [_phase(*phase) for phase in run] for name, run in runs.items()}
        for name, run in checked.items():
            self._runs[name] = max(self._runs.get(name, []), run, key=_steps)


def _steps(run: list[Phase]) -> int:
    return sum(phase.steps for phase in run)


def _phase(noise_multiplier: object, sample_rate: object, steps: object) -> Phase:
    return Phase(
        arguments.not_negative("noise_multiplier", noise_multiplier),
        arguments.sample_rate(sample_rate),
        arguments.count("steps", steps),
    )

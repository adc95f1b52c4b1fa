"""Opacus's view of the ledger."""

from typing import Any

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.ledger import Ledger


class Accountant:
    def __init__(self, mechanism: str) -> None:
        if mechanism not in ("prv", "rdp"):
            raise InvalidArgument(
                f'accountant must be "prv" or "rdp", not {mechanism!r}. ("gdp" can understate ε.)'
            )
        self._mechanism = mechanism
        self.ledger = Ledger(renyi=mechanism == "rdp")

    def __len__(self) -> int:
        return self.ledger.steps

    def mechanism(self) -> str:
        return self._mechanism

    @property
    def history(self) -> list[Phase]:
        """(noise multiplier, sample rate, steps) for each run of like steps."""
        return self.ledger.history

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        self.ledger.charge(Phase(noise_multiplier, sample_rate, 1))

    def get_epsilon(self, delta: float) -> float:
        return self.ledger.epsilon(delta)

    def state_dict(self) -> dict[str, Any]:
        history = [tuple(phase) for phase in self.history]
        return {"mechanism": self._mechanism, "history": history, "runs": self.ledger.entries()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add the steps that this accountant has not seen. Opacus's own state has one run."""
        history = state_dict.get("history")
        self.ledger.merge(state_dict.get("runs") or {f"opacus {history}": state_dict["history"]})

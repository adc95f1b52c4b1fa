"""Opacus's view of the ledger."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.accounting import (
    Phase,
    calibrate,
    checked_phase,
    composed_epsilon,
    renyi_epsilon,
)
from eachgrad.privacy.accounting.ledger import Ledger

__all__ = ["IAccountant"]

StepHistory = list[tuple[float, float, int]]
Orders = Iterable[float] | None


class IAccountant:
    """Counts steps, and bounds their ε. One that belongs to an engine never forgets a step."""

    _MECHANISM = "prv"

    def __init__(self) -> None:
        self._ledger, self._has_engine = Ledger(), False
        self._shown: StepHistory = []  # What ``history`` gives. Users also append to it.
        self._as_shown: StepHistory = []

    def __len__(self) -> int:
        return self._settled().steps

    @classmethod
    def mechanism(cls) -> str:
        return cls._MECHANISM

    @property
    def history(self) -> StepHistory:
        """(noise multiplier, sample rate, steps) for each run of like steps."""
        self._settled()
        return self._shown

    @history.setter
    def history(self, history: Iterable[Sequence[Any]]) -> None:
        phases = list(history)
        self.history[:] = phases  # type: ignore[assignment]
        self._settled()

    def _settled(self) -> Ledger:
        """The ledger, with what has been done to ``history`` since it was shown."""
        try:
            if self._shown != self._as_shown:
                self._adopt([checked_phase(*phase) for phase in self._shown])
        finally:
            self._as_shown = [(noise, rate, n) for noise, rate, n in self._ledger.history]
            self._shown[:] = self._as_shown
        return self._ledger

    def _own_steps(self) -> int:
        """Those that were not loaded from another run."""
        ledger = self._settled()
        return sum(steps for *_, steps in ledger.entries().get(ledger.own, []))

    def _rename(self, name: str) -> None:
        """Charge later steps under a name that all ranks share, so their checkpoints agree."""
        entries, self._ledger = self._settled().entries(), Ledger(name)
        self._ledger.merge(entries)

    def _adopt(self, phases: list[Phase]) -> None:
        if not self._has_engine:
            self._ledger, self._as_shown = Ledger(), []
        more: Counter[tuple[float, float]] = Counter()
        for sign, history in ((1, phases), (-1, self._as_shown)):
            for noise, rate, steps in history:
                more[noise, rate] += sign * steps
        if -more:
            raise InvalidArgument(
                "This history lacks steps that the engine has counted, so its ε would be too low. "
                "Only add to an engine's history. To plan a run, use an accountant of your own."
            )
        for kind, steps in (+more).items():
            self._ledger.charge(Phase(*kind, steps))

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        self._settled().charge(checked_phase(noise_multiplier, sample_rate, 1))

    def get_epsilon(
        self,
        delta: float,
        alphas: Orders = None,
        *,
        eps_error: float | None = None,
        delta_error: float | None = None,
    ) -> float:
        """An upper bound. ``alphas`` are for Rényi DP alone; the errors allowed change nothing."""
        return self._epsilon(self._settled().history, delta, alphas)

    def get_privacy_spent(self, delta: float, alphas: Orders = None) -> tuple[float, float]:
        """Rényi DP's bound on ε, and the order that gives it."""
        return renyi_epsilon(self._settled().history, delta, alphas)

    def _epsilon(self, phases: list[Phase], delta: float, alphas: Orders) -> float:
        return composed_epsilon(phases, delta)

    def _noise_for(
        self, target: float, delta: float, rate: float, steps: int, alphas: Orders
    ) -> float:
        """The least noise at which these steps, and those so far, stay within ``target``."""
        history, orders = self._settled().history, None if alphas is None else list(alphas)
        if (spent := self._epsilon(history, delta, orders)) >= target:
            raise InvalidArgument(
                f"This engine has already spent ε={spent:.3f}, which leaves nothing of "
                f"target_epsilon={target:g}. Raise the target."
            )
        return calibrate(
            lambda noise: self._epsilon([*history, Phase(noise, rate, steps)], delta, orders),
            target,
        )

    def state_dict(self) -> dict[str, Any]:
        history = list(self.history)
        return {"mechanism": self._MECHANISM, "history": history, "runs": self._ledger.entries()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add the steps that this accountant has not seen. Opacus's own state has one run."""
        history = state_dict.get("history")
        runs = state_dict.get("runs") or {f"opacus {history}": state_dict["history"]}
        self._settled().merge(runs)


class PRVAccountant(IAccountant):
    """Privacy loss distributions."""


class RDPAccountant(IAccountant):
    """Rényi DP, whose bound is the looser one."""

    _MECHANISM = "rdp"

    def _epsilon(self, phases: list[Phase], delta: float, alphas: Orders) -> float:
        return renyi_epsilon(phases, delta, alphas)[0]


def create_accountant(mechanism: str) -> IAccountant:
    if mechanism not in ("prv", "rdp"):
        raise InvalidArgument(
            f'accountant must be "prv" or "rdp", not {mechanism!r}. ("gdp" can understate ε.)'
        )
    return PRVAccountant() if mechanism == "prv" else RDPAccountant()

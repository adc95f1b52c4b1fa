"""The optimiser whose ``step`` hands over to the private run."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from eachgrad import arguments
from eachgrad.privacy import optimizers
from eachgrad.privacy.loop import loss_scaling
from eachgrad.privacy.loop.driver import Loop
from eachgrad.privacy.loop.watch import unwatched
from eachgrad.privacy.mechanism import GaussianNoise

_SHARED = ("param_groups", "state", "defaults")
_LEDGER, _BOUND = "eachgrad_ledger", "eachgrad_adapted_bound"


class PrivateOptimizer(Optimizer):
    """Shares its groups, state and hooks with ``original_optimizer``.

    ``noise_multiplier`` and ``max_grad_norm`` may be set between steps, by a schedule that does not
    look at the data. Each step is charged at the noise that it had.
    """

    _step_supports_amp_scaling = True  # So a GradScaler leaves it to step, and skips none.
    _scaler: GradScaler | None = None  # One that has looked at this step's gradients.

    def __init__(self, loop: Loop, expected_batch_size: int, loss_reduction: str) -> None:
        self.original_optimizer, self.loop = loop.run.optimizer, loop
        ranks = loop.run.processes.replicas  # As in Opacus, the size is each rank's.
        self.expected_batch_size = expected_batch_size / ranks if ranks > 1 else expected_batch_size
        self.loss_reduction = loss_reduction
        self.noise_multiplier = loop.run.mechanism.noise.multiplier
        self.max_grad_norm = loop.run.mechanism.clipper.bound
        self._adapts = loop.run.mechanism.clipper.adaptation is not None
        self._hook: Callable[[PrivateOptimizer], None] | None = None
        self._charge_what_was_loaded()
        loop.before_adding = self._renew_mechanism

    def __getattr__(self, name: str) -> Any:
        if name == "original_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        if name == "param_groups":
            self._scaler = loss_scaling.scaler_of(sys._getframe(1)) or self._scaler
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.original_optimizer if name in _SHARED else self, name, value)

    def __repr__(self) -> str:
        return f"PrivateOptimizer({self.original_optimizer!r})"

    def state_dict(self) -> dict[str, Any]:
        """With the privacy spent, since a framework's checkpoint knows nothing of the engine."""
        state = self.original_optimizer.state_dict()
        # In a group, where it outlasts being loaded into the optimiser before make_private.
        state["param_groups"][0][_LEDGER] = self.loop.run.ledger.entries()
        if self._adapts:
            state["param_groups"][0][_BOUND] = float(self.max_grad_norm)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)
        self._charge_what_was_loaded()

    def _charge_what_was_loaded(self) -> None:
        group = self.original_optimizer.param_groups[0]
        self.loop.run.ledger.merge(group.pop(_LEDGER, {}))
        if (bound := group.pop(_BOUND, None)) is not None and self._adapts:
            self.max_grad_norm = bound

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def attach_step_hook(self, fn: Callable[["PrivateOptimizer"], None]) -> None:
        """Call ``fn`` once ``.grad`` is private, before the update. Steps are still counted."""
        self._hook = fn

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.loop.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaler, self._scaler = self._scaler, None
        with unwatched():
            scale = None if scaler is None else loss_scaling.taken_over(scaler, self)
        self.loop.step(self._update, scale)
        return loss

    def _renew_mechanism(self) -> None:
        self._charge_what_was_loaded()
        run = self.loop.run
        run.mechanism = replace(
            run.mechanism,
            noise=GaussianNoise(arguments.not_negative("noise_multiplier", self.noise_multiplier)),
            clipper=run.mechanism.clipper.scaled_to(
                arguments.positive("max_grad_norm", self.max_grad_norm)
            ),
        )
        if self.loss_reduction == "mean":
            divisor = arguments.positive("expected_batch_size", self.expected_batch_size)
            run.mechanism = replace(run.mechanism, divisor=divisor * run.processes.replicas)

    def _update(self) -> None:
        if self._adapts:
            self.max_grad_norm = self.loop.run.mechanism.clipper.bound
        if self._hook is not None:
            self._hook(self)
        optimizers.step(self.original_optimizer)

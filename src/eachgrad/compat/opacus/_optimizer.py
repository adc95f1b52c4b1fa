"""The optimiser whose ``step`` clips, adds noise and is counted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eachgrad.compat.opacus._loader import Ticket, Tickets
from eachgrad.compat.opacus._module import Recorder
from eachgrad.compat.opacus._passes import ForwardPass
from eachgrad.errors import EachgradError, SamplesInteract
from eachgrad.gradients import per_sample
from eachgrad.gradients.result import accumulate
from eachgrad.privacy import arguments, optimizers
from eachgrad.privacy.clipping import Clipping
from eachgrad.privacy.independence import mixing_in_graph
from eachgrad.privacy.keystream import Stream
from eachgrad.privacy.noise import noisy_mean

_SHARED = ("param_groups", "state", "defaults")


@dataclass(frozen=True)
class Mechanism:
    """What ``make_private`` fixes for an optimiser."""

    module: nn.Module
    recorder: Recorder
    tickets: Tickets
    expected_batch_size: int
    loss_reduction: str
    layer_shares: Mapping[str, float] | None  # Each parameter's bound over the whole bound.
    noise: Callable[[], Stream]
    charge: Callable[[float], None]


@dataclass
class _Partial:
    """The clipped sum of the pieces of one batch so far."""

    batch: object = None
    sums: dict[str, Tensor] = field(default_factory=dict)
    bound: float = 0.0


class PrivateOptimizer(Optimizer):
    """Shares its groups, state and hooks with ``original_optimizer``.

    ``noise_multiplier`` and ``max_grad_norm`` may be set between steps, by a schedule that does not
    look at the data. Each step is charged at the noise that it had.
    """

    _step_supports_amp_scaling = True  # So that a GradScaler calls step, which can refuse it.

    def __init__(
        self, optimizer: Optimizer, mechanism: Mechanism, noise_multiplier: float, bound: float
    ) -> None:
        self.original_optimizer = optimizer
        self.noise_multiplier, self.max_grad_norm = noise_multiplier, bound
        self._mechanism, self._partial = mechanism, _Partial()
        self._hook: Callable[[PrivateOptimizer], None] | None = None
        mechanism.recorder.on_forward = optimizer.zero_grad

    def __getattr__(self, name: str) -> Any:
        if name == "original_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.original_optimizer if name in _SHARED else self, name, value)

    def __repr__(self) -> str:
        return f"PrivateOptimizer({self.original_optimizer!r})"

    @property
    def tickets(self) -> Tickets:
        return self._mechanism.tickets

    @property
    def expected_batch_size(self) -> int:
        return self._mechanism.expected_batch_size

    @property
    def loss_reduction(self) -> str:
        return self._mechanism.loss_reduction

    def state_dict(self) -> dict[str, Any]:
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def attach_step_hook(self, fn: Callable[["PrivateOptimizer"], None]) -> None:
        """Call ``fn`` once ``.grad`` is private, before the update. Steps are still counted."""
        self._hook = fn

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients always become None: any tensor there before ``step`` would be a raw one."""
        self._mechanism.recorder.forget()
        self.original_optimizer.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if "found_inf" in vars(self):
            del self.found_inf, self.grad_scale
            raise EachgradError(
                "A GradScaler's factor would be clipped along with the gradient, and its skipped "
                "steps reveal the data. Use bfloat16 autocast, which needs no scaler."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        mechanism = self._mechanism
        noise = arguments.not_negative("noise_multiplier", self.noise_multiplier)
        held = optimizers.held_parameters(mechanism.module, self.original_optimizer)
        parameters, clipping = optimizers.trainable(held), self._clipping()
        clipping.check_names(parameters, held)
        passes, mechanism.recorder.passes = mechanism.recorder.passes, []
        try:
            ticket = self._add_piece(passes, parameters, clipping, private=noise > 0)
        finally:
            for forward_pass in passes:
                forward_pass.release()
        if ticket.last:
            self._release(parameters, noise)
        return loss

    def _clipping(self) -> Clipping:
        bound = arguments.positive("max_grad_norm", self.max_grad_norm)
        shares = self._mechanism.layer_shares
        if shares is None:
            return Clipping.create("flat", bound)
        return Clipping.create("per_layer", {name: bound * part for name, part in shares.items()})

    def _add_piece(
        self,
        passes: list[ForwardPass],
        parameters: Mapping[str, Tensor],
        clipping: Clipping,
        private: bool,
    ) -> Ticket:
        ticket = self._ticket_for(passes, parameters, private)
        if ticket.batch is not self._partial.batch:
            self._partial = _Partial(ticket.batch)
        self._partial.bound = max(self._partial.bound, clipping.bound)
        if ticket.indices:
            with torch.enable_grad():
                mean = self.loss_reduction == "mean"
                losses = passes[0].losses(len(ticket.indices), mean, parameters)
            grads = per_sample(losses, parameters)
            if grads._interaction is not None:
                raise mixing_in_graph(grads._interaction)
            total, _ = clipping.sum(grads)
            if len(ticket.indices) > 1:
                self._mechanism.recorder.check(passes[0], parameters, grads._operations)
            accumulate(self._partial.sums, total)
        return ticket

    def _ticket_for(
        self, passes: list[ForwardPass], parameters: Mapping[str, Tensor], private: bool
    ) -> Ticket:
        if not passes and self.tickets.newest_has(0):
            return self.tickets.open.pop()
        raw = [name for name, parameter in parameters.items() if parameter.grad is not None]
        self.original_optimizer.zero_grad()  # So that nothing can step on a raw gradient later.
        if len(passes) != 1:
            raise EachgradError(
                "optimizer.step() needs backward() through the tensors from one call of the model "
                f"itself, and had {len(passes)}. To accumulate gradients, use BatchMemoryManager; "
                "for several calls on a record, eachgrad.PrivateTrainer."
            )
        if raw:
            raise EachgradError(
                f"The loss reaches {raw[0]} other than through the model's outputs, so that part "
                "cannot be clipped by record. Use the optimiser's weight_decay for a penalty, and "
                "call the model itself, not its layers; or use eachgrad.PrivateTrainer."
            )
        (forward_pass,) = passes
        if private and forward_pass.shares_divisor:
            raise SamplesInteract(
                "The loss is a mean cross-entropy with class weights, or with labels ignored or "
                "left out. It divides by a total over the batch, so one record rescales the "
                'others\' gradients and ε would not hold. Use reduction="none", reduce each '
                "record's losses by themselves, and then reduce over the records."
            )
        ticket = self.tickets.take(forward_pass.has_rows_for)
        if ticket is not None:
            return ticket
        # One record owns everything, even if squeeze() has taken its dimension.
        if self.tickets.newest_has(1) or (self.tickets.newest_has(0) and forward_pass.rows() <= 1):
            return self.tickets.open.pop()
        if not private and forward_pass.has_rows_for(forward_pass.rows()):
            # Without noise there is no guarantee to break, so any batch will do for debugging.
            return Ticket(list(range(forward_pass.rows())), object(), last=True)
        if not self.tickets.open:
            raise EachgradError(
                "This step has no fresh batch, so ε would not hold. Take each step's batch from "
                "the data loader that make_private returned, and use it once."
            )
        raise EachgradError(
            f"The batch has {len(self.tickets.open[-1].indices)} records, but the model's outputs "
            f"have shapes {forward_pass.shapes()}. Each needs one row for each record, on "
            "dimension 0, or 1 with batch_first=False. Reshape them inside the model."
        )

    def _release(self, parameters: Mapping[str, Tensor], noise_multiplier: float) -> None:
        partial, self._partial = self._partial, _Partial()
        grads = noisy_mean(
            partial.sums,
            parameters,
            self._mechanism.noise(),
            deviation=noise_multiplier * partial.bound,
            divisor=self.expected_batch_size if self.loss_reduction == "mean" else 1,
        )
        self._mechanism.charge(noise_multiplier)
        optimizers.set_gradients(self.original_optimizer, parameters, grads)
        if self._hook is not None:
            self._hook(self)
        optimizers.step(self.original_optimizer)

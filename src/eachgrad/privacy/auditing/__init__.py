"""Testing a trainer's ε by attacking it: canaries go through its own sampler, clipper and noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.precision import widened
from eachgrad.privacy import optimizers
from eachgrad.privacy.accounting import Phase, composed_epsilon
from eachgrad.privacy.auditing.bounds import Rates
from eachgrad.privacy.auditing.canaries import Canaries
from eachgrad.privacy.auditing.scores import Scores
from eachgrad.privacy.trainer import PrivateTrainer

_DRIFT = 10  # Canaries drive an adaptive bound one way for ever, so it starts again from here.


@dataclass(frozen=True)
class Audit:
    """What an audit found. Both bounds hold together, with probability ``confidence``.

    Attributes:
        epsilon: A lower bound on ε, for a run that is the planned one but for its noise level. If
            the claim is true, it passes ``claimed`` with probability at most 1 − ``confidence``.
        direct_epsilon: A lower bound on ε that assumes nothing of the run's form.
        claimed: The ε that the planned steps are charged.
        delta: The δ of all three.
        confidence: As given to ``audit``.
        planted: The canaries that were in a run.
        absent: The canaries that were left out, for comparison.
    """

    epsilon: float
    direct_epsilon: float
    claimed: float
    delta: float
    confidence: float
    planted: int
    absent: int

    @property
    def refutes_claim(self) -> bool:
        """Whether the canaries leaked more than ``claimed`` allows."""
        return self.epsilon > self.claimed

    def __str__(self) -> str:
        verdict = "REFUTED: the run leaks more" if self.refutes_claim else "not refuted"
        claimed = np.ceil(1000 * self.claimed) / 1000
        fitted, direct = np.floor([1000 * self.epsilon, 1000 * self.direct_epsilon]) / 1000
        return (
            f"Claimed     ε = {claimed:.3f} at δ = {self.delta:g}, {verdict}\n"
            f"Found       ε ≥ {fitted:.3f} by fitting the noise, and ε ≥ {direct:.3f} directly\n"
            f"Confidence  {100 * self.confidence:g}%, from {self.planted:,} planted canaries and "
            f"{self.absent:,} absent ones"
        )


def audit(
    trainer: PrivateTrainer, *, runs: int = 1, confidence: float = 0.95, seed: int | None = None
) -> Audit:
    """Take the trainer's planned steps on canaries, and return a lower bound on their ε.

    The canaries take the place of the private records, which are not read. So the audit spends no
    budget, and the weights, gradients and optimiser stay as they were.

    >>> model = torch.nn.Linear(100, 100)
    >>> trainer = PrivateTrainer(
    ...     model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(5000, 100),
    ...     lambda x: model(x).square().sum(1),
    ...     batch_size=1000, max_norm=1.0, delta=1e-5, steps=5, noise_multiplier=1.5,
    ... )
    >>> found = audit(trainer, seed=0)
    >>> 0.6 * found.claimed < found.epsilon < found.claimed
    True

    Args:
        trainer: Before, during or after its run. With several ranks, each calls ``audit``.
        runs: How often to take all the steps. Each run plants new canaries, and tightens the bound.
        confidence: The probability that the bounds hold.
        seed: Makes the audit repeatable. The trainer's own seed is never used.
    """
    arguments.instance("trainer", trainer, PrivateTrainer)
    runs, confidence = (
        arguments.count("runs", runs),
        arguments.probability("confidence", confidence),
    )
    seed, run = arguments.optional_count("seed", seed, least=0), trainer._run
    if not trainer.noise_multiplier:
        raise InvalidArgument("With no noise, ε is inf, so there is no claim to audit. Add noise.")
    if run.processes.shares_batches or run.processes.shards_gradients:
        raise InvalidArgument(
            "Canaries need whole parameters, and this model's are sharded. Audit a trainer with "
            "the same arguments on the unsharded model."
        )
    generator = np.random.default_rng(
        int.from_bytes(run.processes.random_bytes(16)) if seed is None else seed
    )
    grads = [(parameter, parameter.grad) for parameter in optimizers.parameters_of(run.optimizer)]
    try:
        planted, absent, charged = zip(
            *(_attack(trainer, generator) for _ in range(runs)), strict=True
        )
    finally:
        for parameter, grad in grads:
            parameter.grad = grad
    scores = torch.cat(planted).numpy(), torch.cat(absent).numpy()
    rates, delta = Rates.of(*scores, confidence), trainer.delta
    direct, fitted = rates.epsilon(delta), rates.fitted_epsilon(charged[0], delta)
    claimed = composed_epsilon(charged[0], delta)
    return Audit(max(fitted, direct), direct, claimed, delta, confidence, *map(len, scores))


def _attack(
    trainer: PrivateTrainer, generator: np.random.Generator
) -> tuple[Tensor, Tensor, list[Phase]]:
    """One run: the planted canaries' scores, the absent ones', and what the run was charged."""
    parameters, mechanism = trainer._run.parameters(), trainer._first_mechanism
    size = mechanism.sampler.size
    canaries = Canaries(parameters, mechanism.clipper, size, generator)
    records = canaries.records_like(trainer._run.records)
    twin = trainer._twin(records, canaries.losses, int.from_bytes(generator.bytes(16)))
    run = twin._run
    canaries.allow_for(run.whitener, is_masked=mechanism.sparsifier.final_share > 0)
    scores = Scores(mechanism.noise, mechanism.sampler.expected / size)
    while twin.steps_left:
        if not 1 / _DRIFT < run.mechanism.clipper.bound / mechanism.clipper.bound < _DRIFT:
            run.mechanism = mechanism
        scale = mechanism.divisor / run.mechanism.clipper.bound
        twin.backward()
        grads = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        sums = {name: widened(grad.to_dense()) * scale for name, grad in grads.items()}
        scores.add(canaries.read(sums, run.mask))
    planted, absent = scores.total().split([canaries.planted, canaries.absent])
    return planted, absent, run.ledger.history

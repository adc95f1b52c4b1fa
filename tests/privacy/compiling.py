"""Trainers with compile=True, beside eager twins."""

import copy
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from eachgrad import PrivateTrainer
from eachgrad.compat.opacus import PrivacyEngine
from tests.privacy.helpers import small_case, weights
from tests.zoo import trainable


def small(records=12, **options):
    case = small_case(records, **options)
    return case.model, (*case.inputs, case.targets)


def tracer_of(trainer):
    return trainer._run.tracer


def gradients(trainer, model, steps, between=lambda step: None):
    found = []
    for step in range(steps):
        between(step)
        trainer.step()
        grads = (p.grad for p in trainable(model).values())
        found.append(torch.cat([grad.flatten() for grad in grads]))
    return found


def twins(model, tensors, losses, steps=5, between=None, tolerance=1e-10, **options):
    """Check that both take the same seeded steps, and return the compiled one's tracer.

    ``losses`` takes a model and a batch, and ``between`` a model and the step's number.
    """
    results = []
    for compiles in (False, True):
        own = copy.deepcopy(model)
        random.seed(0)
        np.random.seed(0)
        settings = {"batch_size": len(tensors[0]), "max_norm": 0.5, "noise_multiplier": 0.0}
        trainer = PrivateTrainer(
            own,
            torch.optim.SGD(trainable(own).values(), lr=0.05),
            TensorDataset(*tensors),
            lambda batch, own=own: losses(own, *batch),
            **settings | {"delta": 1e-6, "steps": steps, "seed": 7, "compile": compiles} | options,
        )
        before_step = (lambda step, own=own: between(own, step)) if between else lambda step: None
        results.append(gradients(trainer, own, steps, before_step))
    for step, (eager, compiled) in enumerate(zip(*results, strict=True)):
        assert eager.norm() > 0
        assert (compiled - eager).norm() <= tolerance * eager.norm(), step
    return tracer_of(trainer)


def drop_in(model, loss_of, epochs=4):
    engine, records = PrivacyEngine(), TensorDataset(*small(24)[1])
    torch.manual_seed(3)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(records, batch_size=6),
        noise_multiplier=0.5,
        max_grad_norm=0.5,
        noise_generator=torch.Generator().manual_seed(1),
    )
    losses = []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return weights(model), losses, optimizer.loop.run.tracer

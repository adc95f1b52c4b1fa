"""The two ways to train a program privately.

By default every step takes all the records and leaves the weights alone. The noise is faint and
not zero, because a run without noise promises nothing and so may be held to less.
"""

import itertools

import torch
from torch.utils.data import DataLoader

from eachgrad import PrivateTrainer
from eachgrad.compat.opacus import PrivacyEngine
from tests.privacy.programs.program import trained

DELTA = 1e-6
FAINT = 1e-12


class Route:
    def __init__(self, program, steps=1, batch_size=None, max_norm=1.0, noise=FAINT, lr=0.0):
        self.program, self.batch_size = program, batch_size or len(program.dataset)
        self.steps_taken = 0
        self.rows = 0  # How many losses the last step had.
        self.start(torch.optim.SGD(trained(program.model), lr=lr), steps, max_norm, noise)

    def step(self):
        """Takes a step, and returns the noisy sum that it released, flat and in float64."""
        self.rows = 0
        self.update()
        self.steps_taken += 1
        if self.program.after_step:
            self.program.after_step(self.program.model, self.steps_taken)
        mean = torch.cat([parameter.grad.flatten() for parameter in trained(self.program.model)])
        return mean.double() * self.batch_size


class TrainerRoute(Route):
    def start(self, optimizer, steps, max_norm, noise):
        program = self.program
        self.trainer = PrivateTrainer(
            program.model,
            optimizer,
            program.dataset,
            lambda batch: program.losses(program.model, batch),
            collate_fn=program.collate_fn,
            batch_size=self.batch_size,
            max_norm=max_norm,
            noise_multiplier=noise,
            steps=steps,
            delta=DELTA,
            non_private_callback=self.count_rows,
        )

    def count_rows(self, losses, norms):
        self.rows += len(losses)

    def update(self):
        self.trainer.step()

    def epsilon(self):
        return self.trainer.epsilon()


class DropInRoute(Route):
    def start(self, optimizer, steps, max_norm, noise):
        program, self.engine = self.program, PrivacyEngine()
        self.model, self.optimizer, loader = self.engine.make_private(
            module=program.model,
            optimizer=optimizer,
            data_loader=DataLoader(program.dataset, self.batch_size, collate_fn=program.collate_fn),
            noise_multiplier=noise,
            max_grad_norm=max_norm,
            rand_on_empty=program.rand_on_empty,
        )
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def update(self):
        batch = next(self.batches)
        self.optimizer.zero_grad()
        losses = self.program.losses(self.model, batch)
        losses.mean().backward()
        self.optimizer.step()
        self.rows = len(losses)

    def epsilon(self):
        return self.engine.get_epsilon(DELTA)


ROUTES = {"trainer": TrainerRoute, "drop_in": DropInRoute}


def last_sum(route, program, steps=1, **options):
    running = route(program, steps, **options)
    return [running.step() for _ in range(steps)][-1]


def through_trainer(program, steps=1, **options):
    """The sum that the last of ``steps`` steps of ``PrivateTrainer`` releases."""
    return last_sum(TrainerRoute, program, steps, **options)


def through_drop_in(program, steps=1, **options):
    """The sum that the last of ``steps`` steps of Opacus's usual loop releases."""
    return last_sum(DropInRoute, program, steps, **options)

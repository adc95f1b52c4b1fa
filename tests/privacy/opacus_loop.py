"""Opacus's usual loop, on either engine."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from eachgrad.compat.opacus import PrivacyEngine
from eachgrad.privacy import epsilon_for
from tests.privacy.helpers import clipped, gradient_rows, movement, small_case


class Loop:
    """By default one noiseless step over all the records, which subtracts the clipped sum."""

    def __init__(self, case=None, engine=None, batch_size=None, loader=None, **options):
        self.case = case = case or small_case()
        self.engine = engine or PrivacyEngine()
        dataset = TensorDataset(*case.inputs, case.targets)
        make = self.engine.make_private_with_epsilon if "epochs" in options else None
        defaults = {"max_grad_norm": 1.0} | ({} if make else {"noise_multiplier": 0.0})
        self.model, self.optimizer, *self.criterion, self.loader = (
            make or self.engine.make_private
        )(
            module=case.model,
            optimizer=torch.optim.SGD(case.model.parameters(), lr=len(dataset), momentum=0.5),
            data_loader=loader or DataLoader(dataset, batch_size or len(dataset), shuffle=True),
            **defaults | options,
        )

    def loss(self, batch):
        return self.case.losses(self.model(*batch[:-1]), batch[-1]).mean()

    def epoch(self, loader=None, loss=None):
        for batch in loader or self.loader:
            self.optimizer.zero_grad()
            (loss or self.loss)(batch).backward()
            self.optimizer.step()

    def moved(self, **options):
        return movement(self.case.model, lambda: self.epoch(**options))


def expected_sum(case):
    return clipped(gradient_rows(case), 1.0).sum(0)


def spent(steps, noise=1.0, rate=1 / 3):
    return epsilon_for(noise_multiplier=noise, sample_rate=rate, steps=steps, delta=1e-5)

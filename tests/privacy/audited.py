"""A trainer to audit, whose records must never be read."""

import torch
from torch import nn

from eachgrad import PrivateTrainer


class Unreadable:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("A private record was read.")


def audited(records=5000, width=100, model=None, **options):
    """By default, four steps at a sample rate of a half, which are charged ε = 1.491."""
    model = model or nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    plan = {"batch_size": records // 2, "steps": 4, "noise_multiplier": 3.0, "max_norm": 0.3}
    return PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=1.0),
        Unreadable(records),
        lambda x: model(x).flatten(1).sum(1),
        delta=1e-5,
        **plan | {"micro_batch": 1000} | options,
    )

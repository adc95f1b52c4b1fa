"""Models whose samples are not independent."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.zoo.cases import (
    between_convs,
    chain,
    floats,
    make_case,
    mixing,
)


@mixing
def batch_norm_train():
    return between_convs(nn.BatchNorm2d(4))


class MinibatchStddev(nn.Module):
    def forward(self, x):
        spread = (x.var(0, correction=0) + 1e-8).sqrt().mean()
        return torch.cat([x, spread.expand(len(x), 1, *x.shape[2:])], dim=1)


@mixing
def minibatch_stddev():
    model = chain(nn.Conv2d(2, 3, 3), MinibatchStddev(), nn.Conv2d(4, 1, 2))
    return make_case(model, floats(2, 4, 6))


def in_batch_contrastive(views: Tensor, _targets: Tensor) -> Tensor:
    """Each sample must pick out its own second view among those of the whole batch."""
    first, second = F.normalize(views, dim=-1).unbind(1)
    return -(first @ second.T / 0.2).log_softmax(1).diagonal()


@mixing
def contrastive_loss():
    model = chain(nn.Linear(3, 6), nn.Linear(6, 4))
    return make_case(model, floats(2, 3), losses=in_batch_contrastive)


class SubtractBatchMean(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@mixing
def input_batch_mean():
    """The mixing comes before any parameter, so it is not in the autograd graph."""
    model = nn.Sequential(SubtractBatchMean(), chain(nn.Linear(3, 6), nn.Linear(6, 2)))
    return make_case(model, floats(3))

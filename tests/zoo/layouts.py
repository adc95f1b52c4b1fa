"""Reuse, routing and other layouts."""

from __future__ import annotations

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo.cases import (
    N,
    case,
    chain,
    cross_entropy,
    floats,
    make_case,
)


@case
def mlp():
    return make_case(chain(nn.Linear(3, 6), nn.Linear(6, 4)), floats(3), losses=cross_entropy)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 6, batch_first=True)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@case
def lstm():
    return make_case(Recurrent(nn.LSTM), floats(4, 3))


@case
def gru():
    return make_case(Recurrent(nn.GRU), floats(4, 3))


@case
def layer_called_twice():
    shared = nn.Linear(6, 6)
    return make_case(chain(nn.Linear(3, 6), shared, shared), floats(3))


class MixtureOfExperts(nn.Module):
    """Each token goes to its best expert, so an expert sees rows of many samples."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        flat = x.flatten(0, 1)
        gate, choice = self.router(flat).softmax(-1).max(-1)
        out = torch.zeros_like(flat)
        for k, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == k)
            out = out.index_add(0, rows, (gate[rows, None] * expert(flat[rows])).to(out))
        return out.reshape(x.shape)


@case
def mixture_of_experts():
    return make_case(MixtureOfExperts(), floats(6, 4))


class PerFrame(nn.Module):
    def __init__(self):
        super().__init__()
        self.frame = chain(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(16, 3))

    def forward(self, video):
        return self.frame(video.flatten(0, 1)).unflatten(0, video.shape[:2]).mean(1)


@case
def time_folded_into_batch():
    return make_case(PerFrame(), floats(3, 2, 4, 4), losses=cross_entropy)


class PartlyTrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(nn.Linear(3, 6), nn.Linear(6, 4), nn.Linear(4, 2))
        self.spare_head = nn.Linear(4, 7)
        self.body[0].requires_grad_(False)
        self.body[2].weight.requires_grad_(False)

    def forward(self, x):
        return self.body(x)


@case
def frozen_and_unused():
    return make_case(PartlyTrained(), floats(3))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = chain(nn.Linear(6, 4), nn.Linear(4, 6))

    def forward(self, x):
        return x + checkpoint(self.block, x, use_reentrant=False)


@case
def checkpointing():
    return make_case(chain(nn.Linear(3, 6), Checkpointed(), nn.Linear(6, 2)), floats(3))


class SquareShapes(nn.Module):
    """Batch, length and width all equal N, so no shape says where the batch is."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(N, N)
        self.positions = nn.Embedding(N, N)
        self.sequence_first = nn.Linear(N, N)

    def forward(self, x):
        x = self.embed(x) + self.positions(torch.arange(N, device=x.device))
        return self.sequence_first(x.tanh().transpose(0, 1)).transpose(0, 1)


@case
def every_size_equals_batch():
    return make_case(SquareShapes(), floats(N, N))

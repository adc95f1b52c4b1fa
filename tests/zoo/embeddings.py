"""Embeddings."""

from __future__ import annotations

import torch
from torch import nn

from tests.zoo.cases import (
    VOCAB,
    case,
    chain,
    cross_entropy,
    make_case,
    tokens,
)


@case
def tied_embedding():
    embed, head = nn.Embedding(VOCAB, 6), nn.Linear(6, VOCAB, bias=False)
    head.weight = embed.weight
    return make_case(chain(embed, nn.Linear(6, 6), head), tokens(4), losses=cross_entropy)


class PositionIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, 6)
        self.positions = nn.Embedding(8, 6, padding_idx=1)
        self.head = nn.Linear(6, VOCAB)

    def forward(self, ids):
        place = torch.arange(ids.shape[1], device=ids.device)[None] % 3  # [1, T], broadcast.
        return self.head((self.words(ids) + self.positions(place)).tanh())


@case
def broadcast_position_ids():
    return make_case(PositionIds(), tokens(4), losses=cross_entropy)


@case
def embedding_padding_and_repeats():
    ids = tokens(6)
    ids[:, 1] = ids[:, 0]
    ids[::2, -2:] = 0
    return make_case(chain(nn.Embedding(VOCAB, 4, padding_idx=0), nn.Linear(4, 3)), ids)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(VOCAB, 4, mode="mean")
        self.head = nn.Linear(4, 3)

    def forward(self, ids):
        offsets = torch.arange(len(ids), device=ids.device) * ids.shape[1]
        return self.head(self.bag(ids.flatten(), offsets).tanh())


@case
def embedding_bag():
    ids = tokens(6)
    ids[:, 1] = ids[:, 0]
    return make_case(Bags(), ids, losses=cross_entropy)

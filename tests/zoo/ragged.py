"""Records of different sizes, as slices, graphs, bags and sequences are. Lengths include zero."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.utils import rnn

from tests.zoo.cases import VOCAB, chain, floats, make_case, ragged, tokens

LENGTHS = torch.tensor([2, 6, 1, 0, 3])


def present(x, lengths):
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


def summed_by_owner(rows, lengths):
    owners = torch.repeat_interleave(lengths)
    return rows.new_zeros(len(lengths), *rows.shape[1:]).index_add(0, owners, rows)


class Slices(nn.Module):
    """Each patient's slices go through one network together."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3)
        self.network = chain(*layers, nn.LayerNorm(3))

    def forward(self, x, lengths):
        return summed_by_owner(self.network(x[present(x, lengths)]), lengths)


@ragged
def patients_slices():
    return make_case(Slices(), floats(6, 1, 4, 4), LENGTHS)


class Messages(nn.Module):
    """A graph network, on one ring for each record."""

    def __init__(self):
        super().__init__()
        self.embed, self.message, self.head = nn.Linear(3, 4), nn.Linear(8, 4), nn.Linear(4, 2)

    def forward(self, x, lengths):
        h, owners = self.embed(x[present(x, lengths)]), torch.repeat_interleave(lengths)
        starts, here = (lengths.cumsum(0) - lengths)[owners], torch.arange(len(h), device=x.device)
        there = starts + (here - starts + 1) % lengths[owners]
        for _ in range(2):
            sent = self.message(torch.cat([h[here], h.index_select(0, there)], 1)).tanh()
            h = h.scatter_add(0, there[:, None].expand_as(sent), sent)
        return self.head(torch.segment_reduce(h, "sum", lengths=lengths))


@ragged
def graph_network():
    return make_case(Messages(), floats(7, 3), LENGTHS + 1)


class MaskedTokens(nn.Module):
    """The tied head sees only the masked tokens."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCAB, 4), nn.LayerNorm(4)
        self.head = nn.Linear(4, VOCAB)
        self.head.weight = self.embed.weight

    def forward(self, ids, lengths):
        h = self.norm(self.embed(ids)).cumsum(1)
        return summed_by_owner(self.head(h[present(ids, lengths)]).tanh(), lengths)


@ragged
def masked_tokens():
    return make_case(MaskedTokens(), tokens(6), LENGTHS)


class UnevenBags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.gate = nn.EmbeddingBag(VOCAB, 4, mode="sum"), nn.Embedding(VOCAB, 1)

    def forward(self, ids, lengths):
        ids = ids[present(ids, lengths)]
        return self.bag(ids, lengths.cumsum(0) - lengths, self.gate(ids)[:, 0].sigmoid())


@ragged
def uneven_bags():
    return make_case(UnevenBags(), tokens(6), LENGTHS)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Linear(3, 3), nn.LSTM(3, 2, bidirectional=True)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(self.embed(x), lengths.cpu(), True, enforce_sorted=False)
        outputs, (last, _) = self.rnn(packed)
        padded, _ = rnn.pad_packed_sequence(outputs, batch_first=True)
        return padded.sum(1) + last.transpose(0, 1).flatten(1)


@ragged
def packed_lstm():
    return make_case(Packed(), floats(4, 3), torch.tensor([2, 4, 1, 1, 2]))


class OneByOne(nn.Module):
    """Each record is cropped to its own size, and so goes through the layers alone."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.head = nn.Conv1d(2, 2, 1), nn.Conv1d(2, 3, 2), nn.Linear(3, 2)

    def forward(self, x, lengths):
        h = self.stem(x)
        crops = (h[n : n + 1, :, : length + 2] for n, length in enumerate(lengths.tolist()))
        return torch.cat([self.head(self.conv(crop).tanh().mean(2)) for crop in crops])


@ragged
def loop_over_records():
    return make_case(OneByOne(), floats(2, 8), LENGTHS.clamp(max=2))

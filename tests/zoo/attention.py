"""Attention."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from tests.zoo.cases import (
    case,
    cross_entropy,
    floats,
    make_case,
    parameter,
)


class Attention(nn.Module):
    def __init__(self, width, heads=2):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads = heads

    def forward(self, x, bias=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(2, 8, 2, stride=2)
        self.cls_token = parameter(1, 1, 8)
        self.positions = parameter(1, 7, 8)
        self.norm = nn.LayerNorm(8)
        self.attention = Attention(8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        x = x + self.attention(self.norm(x))
        return self.head(x[:, 0])


@case
def vit():
    return make_case(ViT(), floats(2, 4, 6), losses=cross_entropy)


class BuiltinAttention(nn.Module):
    """Batch-first outside; inside, whichever layout the wrapped layer wants."""

    def __init__(self, batch_first, encoder):
        super().__init__()
        self.embed = nn.Linear(3, 8)
        if encoder:
            self.layer = nn.TransformerEncoderLayer(8, 2, 6, dropout=0.0, batch_first=batch_first)
        else:
            self.layer = nn.MultiheadAttention(8, 2, batch_first=batch_first)
        self.batch_first = batch_first
        self.encoder = encoder

    def forward(self, x):
        x = self.embed(x if self.batch_first else x.transpose(0, 1))
        x = self.layer(x) if self.encoder else self.layer(x, x, x)[0]
        return x if self.batch_first else x.transpose(0, 1)


@case
def mha_batch_first():
    return make_case(BuiltinAttention(batch_first=True, encoder=False), floats(4, 3))


@case
def mha_sequence_first():
    return make_case(BuiltinAttention(batch_first=False, encoder=False), floats(4, 3))


@case
def encoder_batch_first():
    return make_case(BuiltinAttention(batch_first=True, encoder=True), floats(4, 3))


@case
def encoder_sequence_first():
    return make_case(BuiltinAttention(batch_first=False, encoder=True), floats(4, 3))


class WindowAttention(nn.Module):
    """Attention within one window, with a learned bias per relative offset."""

    def __init__(self, width, size):
        super().__init__()
        self.attention = Attention(width)
        self.bias_table = parameter(2 * size - 1, self.attention.heads)
        place = torch.arange(size)
        self.register_buffer("offsets", place[:, None] - place + size - 1)

    def forward(self, windows):
        return self.attention(windows, self.bias_table[self.offsets].permute(2, 0, 1))


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        self.window = WindowAttention(8, size=3)

    def forward(self, x):
        x = self.embed(x)
        return x + self.window(x.reshape(-1, 3, 8)).reshape(x.shape)


@case
def window_attention():
    return make_case(Windowed(), floats(6, 2))

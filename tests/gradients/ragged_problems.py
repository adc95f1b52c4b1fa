"""Ragged data at the sizes that the benchmark times. Record sizes are log-normal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn

from tests.networks import cifar_cnn, mlp, small_cnn


class Problem(NamedTuple):
    model: nn.Module
    losses: Callable[[], Tensor]


def record_sizes(batch: int, median: int) -> Tensor:
    """The same spread at any batch size: evenly spaced quantiles, shuffled."""
    quantiles = torch.special.ndtri((torch.arange(batch) + 0.5) / batch)
    return (median * (0.7 * quantiles).exp()).ceil().long()[torch.randperm(batch)]


def by_index_add(rows: Tensor, sizes: Tensor) -> Tensor:
    return rows.new_zeros(len(sizes)).index_add(0, torch.repeat_interleave(sizes), rows)


def by_scatter_add(rows: Tensor, sizes: Tensor) -> Tensor:
    return rows.new_zeros(len(sizes)).scatter_add(0, torch.repeat_interleave(sizes), rows)


def by_segment_reduce(rows: Tensor, sizes: Tensor) -> Tensor:
    return torch.segment_reduce(rows, "sum", lengths=sizes)


def by_split(rows: Tensor, sizes: Tensor) -> Tensor:
    return torch.stack([part.sum() for part in rows.split(sizes.tolist())])


def rows_per_person(batch: int, add_up: Callable[[Tensor, Tensor], Tensor]) -> Problem:
    model, sizes = mlp(64, 256, 256, 1), record_sizes(batch, 20)
    x = torch.randn(int(sizes.sum()), 64)
    return Problem(model, lambda: add_up((model(x)[:, 0] - 1).square(), sizes))


def patients_slices(batch: int) -> Problem:
    model, sizes = small_cnn(1), record_sizes(batch, 12)
    x = torch.randn(int(sizes.sum()), 1, 32, 32)
    return Problem(model, lambda: by_index_add((model(x)[:, 0] - 1).square(), sizes))


def looped_loss(batch: int, is_small: bool) -> Problem:
    """The loop's cost is the same for each record, so it weighs more beside a small model."""
    model = small_cnn(10) if is_small else cifar_cnn()
    x, y = torch.randn(batch, 1 if is_small else 3, 32, 32), torch.randint(10, (batch,))

    def losses() -> Tensor:
        out = model(x)
        return torch.stack([F.cross_entropy(out[n : n + 1], y[n : n + 1]) for n in range(batch)])

    return Problem(model, losses)


def masked_head(batch: int) -> Problem:
    body, head, x = mlp(128, 256, 128), nn.Linear(128, 4000), torch.randn(batch, 64, 128)
    mask = torch.rand(batch, 64) < 0.15
    targets = torch.randint(4000, (int(mask.sum()),))

    def losses() -> Tensor:
        each = F.cross_entropy(head(body(x)[mask]), targets, reduction="none")
        return by_index_add(each, mask.sum(1))

    return Problem(nn.ModuleList([body, head]), losses)


def graphs(batch: int) -> Problem:
    layers, sizes = nn.ModuleList(mlp(128, 256, 128) for _ in range(3)), record_sizes(batch, 25)
    owners = torch.repeat_interleave(sizes)
    x, sources = torch.randn(len(owners), 128), torch.arange(len(owners)).repeat(3)
    first, size = (sizes.cumsum(0) - sizes)[owners[sources]], sizes[owners[sources]]
    ends = first + torch.randint(10**6, sources.shape) % size

    def losses() -> Tensor:
        h = x
        for layer in layers:
            h = layer(h.index_add(0, ends, h.index_select(0, sources)))
        return h.new_zeros(batch, 128).index_add(0, owners, h).square().mean(1)

    return Problem(layers, losses)


def experts(batch: int) -> Problem:
    router, networks = nn.Linear(128, 8), nn.ModuleList(mlp(128, 512, 128) for _ in range(8))
    x = torch.randn(batch * 64, 128)

    def losses() -> Tensor:
        gates, choices = router(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for expert, network in enumerate(networks):
            tokens, ranks = torch.where(choices == expert)
            out.index_add_(0, tokens, network(x[tokens]) * gates[tokens, ranks, None])
        return out.view(batch, -1).square().mean(1)

    return Problem(nn.ModuleList([router, networks]), losses)


def bags(batch: int) -> Problem:
    table, ids = nn.EmbeddingBag(10_000, 16), torch.randint(10_000, (batch, 50))
    return Problem(table, lambda: table(ids).square().sum(1))


def packed_lstm(batch: int) -> Problem:
    lstm, lengths = nn.LSTM(64, 128, batch_first=True), record_sizes(batch, 20).clamp(max=80)
    x = rnn.pack_padded_sequence(torch.randn(batch, 80, 64), lengths, True, enforce_sorted=False)
    return Problem(lstm, lambda: rnn.pad_packed_sequence(lstm(x)[0])[0].square().sum((0, 2)))


# How each is built, its batch, and the most plain steps that it may cost.
PROBLEMS: dict[str, tuple[Callable[[int], Problem], int, float]] = {
    "index_add": (partial(rows_per_person, add_up=by_index_add), 128, 1.5),
    "scatter_add": (partial(rows_per_person, add_up=by_scatter_add), 128, 1.5),
    "segment_reduce": (partial(rows_per_person, add_up=by_segment_reduce), 128, 1.5),
    "split": (partial(rows_per_person, add_up=by_split), 128, 1.5),
    "patients' slices": (patients_slices, 16, 1.5),
    "looped, small CNN": (partial(looped_loss, is_small=True), 128, 1.5),
    "looped, CIFAR CNN": (partial(looped_loss, is_small=False), 32, 1.5),
    "masked head": (masked_head, 32, 1.5),
    "graphs": (graphs, 64, 1.5),
    "experts": (experts, 32, 1.5),
    "EmbeddingBag": (bags, 2048, 3),
    "packed LSTM": (packed_lstm, 64, 3),
}

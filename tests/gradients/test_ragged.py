"""Ragged records: no probe, and no padding to the largest. The zoo has their every quantity."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eachgrad as eg
from eachgrad.forms import Outer, pooled, terms
from eachgrad.kernels import switch
from eachgrad.rules import SHARED, Dense, rule, sample_dims
from tests.gradients.battery import (
    assert_case_exact,
    assert_close,
    assert_exact,
    assert_losses_exact,
    joined,
    one_pass_per_loss,
    slow_parts,
)
from tests.gradients.ragged_problems import PROBLEMS
from tests.memory import peak_bytes
from tests.zoo import RAGGED, trainable


def by_owner(rows, owners, count):
    return rows.new_zeros(count).index_add(0, owners, rows)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_benchmarks_are_derived_and_exact(name):
    model, losses_of = PROBLEMS[name][0](3)
    losses = losses_of()
    assert slow_parts(losses, model) == []
    rows = joined(one_pass_per_loss(losses, trainable(model)), 1)
    total, norms = eg.clipped_sum(losses, model, 1e-3)
    assert_close(norms, rows.norm(dim=1), 1e-4)
    assert_close(joined(total), (1e-3 / rows.norm(dim=1)).clamp(max=1) @ rows, 1e-4)


@pytest.mark.parametrize("layer", ["linear", "embedding", "bag"])
def test_one_huge_record_pads_no_other(layer):
    def peak(count):
        sizes = torch.tensor([1] * (count - 1) + [count])
        ids, owners = torch.randint(64, (2 * count - 1,)), torch.repeat_interleave(sizes)
        weight, x = torch.randn(64, 64, requires_grad=True), F.one_hot(ids, 64).float()
        if layer == "bag":
            losses = F.embedding_bag(ids, weight, sizes.cumsum(0) - sizes).sum(1)
        else:
            rows = x @ weight if layer == "linear" else F.embedding(ids, weight)
            losses = by_owner(rows.sum(1), owners, count)
        return peak_bytes(lambda: eg.clipped_sum(losses, {"w": weight}, 1.0))

    assert peak(10_000) <= 12 * peak(1_000)


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("alone", [1, 10**9])
def test_buckets_change_nothing(name, alone, monkeypatch):
    monkeypatch.setattr(terms, "_FREE_PADDING", 0)
    monkeypatch.setattr(terms, "_ALONE", alone)
    assert_case_exact(RAGGED[name]())


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("widths", [(64, 64), (37, 401), (130, 19)])
def test_the_tuned_norms_agree_with_their_stock_twin(widths, shuffled):
    owners = torch.repeat_interleave(torch.tensor([1, 2, 0, 2, 13, 31, 300, 60, 5]))
    left, right = (torch.randn(len(owners), 1, width) for width in widths)
    left[4], right[4] = left[3] + 1e-3 * left[4], -right[3]  # Sample 3's terms cancel.
    right[1] = torch.nan
    order = torch.randperm(len(owners)) if shuffled else torch.arange(len(owners))
    form = pooled(Outer(left[order], right[order]), owners[order].numpy(), 9)
    truth = [left[owners == n, 0].double().T @ right[owners == n, 0].double() for n in range(9)]
    expected = torch.stack(truth).square().sum((1, 2)).float()
    assert (form.parts[0].tuned_norms() is not None) == switch.tuned_enabled()
    for found in (form.squared_norms(None), form.padded().squared_norms(None)):
        torch.testing.assert_close(found, expected, rtol=3e-3, atol=0, equal_nan=True)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


def test_a_users_dense_rule_is_not_called_for_every_row():
    counts = []

    @rule(Product, 1)
    def written_out(site):
        counts.append(site.count)
        return Dense(site.by_sample(site.saved("tensors")[0]).mT @ site.by_sample(site.grad))

    sample_dims(Product)(lambda ctx, dim: (0, SHARED))
    weight = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    owners = torch.repeat_interleave(torch.tensor([3, 0, 90, 1, 7]))[torch.randperm(101)]
    rows = Product.apply(torch.randn(105, 3).double(), weight)[2:-2].sin().sum(1)
    assert_losses_exact(by_owner(rows, owners, 5), {"w": weight})
    assert max(counts) <= 2 * 5


def test_a_last_step_that_differs_for_every_record_is_not_taken_for_the_batch():
    layer, x = nn.Linear(2, 2).double(), torch.randn(4, 3, 2).double()  # Time comes first.
    last, order = torch.tensor([0, 3, 1]), torch.tensor([2, 0, 1])
    expected = one_pass_per_loss(layer(x)[last, order].sum(1), trainable(layer))
    x[:, 2] = torch.nan
    found = eg.per_sample(layer(x)[last, order].sum(1), layer).stack()
    assert_close(found["weight"][1:], expected["weight"][1:], 1e-12)


def test_ragged_tokens_are_counted_within_their_record_or_refused():
    table = nn.Embedding(3, 2, scale_grad_by_freq=True).double()
    ids, owners = torch.tensor([0, 0, 1, 0, 2, 0]), torch.tensor([1, 1, 0, 0, 0, 1])
    alone = torch.stack([table(ids[owners == n]).sin().sum() for n in range(2)])
    grads = eg.per_sample(by_owner(table(ids).sin().sum(1), owners, 2), table)
    assert_exact(grads, one_pass_per_loss(alone, trainable(table)))
    with pytest.raises(eg.EachgradError, match="scale_grad_by_freq"):
        eg.per_sample(by_owner(table(ids).sin().sum(1)[1:], owners[1:], 2), table)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_hugging_face_mixture_of_experts(implementation):
    from transformers import MixtralConfig, MixtralModel

    from tests.gradients.test_libraries import TEXT

    config = MixtralConfig(num_key_value_heads=1, experts_implementation=implementation, **TEXT)
    model = MixtralModel(config)
    losses = model(torch.randint(11, (4, 6))).last_hidden_state.sin().sum((1, 2))
    assert slow_parts(losses, model) == []
    assert_losses_exact(losses, model, 1e-4)


def test_a_loop_that_keeps_each_records_last_token_needs_no_probe():
    model = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True).double()
    records = [torch.randn(1, length, 4).double() for length in (3, 1, 5)]

    def attended(x):
        return model.self_attn(x, x, x)[0] + model(x)

    losses = torch.stack([attended(model(x))[0, -1].sin().sum() for x in records])
    assert slow_parts(losses, model) == []
    assert_losses_exact(losses, model)

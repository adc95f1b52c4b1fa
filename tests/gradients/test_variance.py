"""Variance survives a mean that is far larger than the deviation, in every form."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from tests.gradients.battery import one_pass_per_loss

SAMPLES = 16


def near(mean, *shape):
    return mean + 0.1 * torch.randn(SAMPLES, *shape)


def linear(mean, *positions):
    layer = nn.Linear(24, 24, bias=False)
    return layer(near(mean, *positions, 24)).flatten(1).sum(1), layer


def convolution(mean, channels):
    layer = nn.Conv2d(channels, channels, 3, bias=False)
    return layer(near(mean, channels, 8, 8)).sum((1, 2, 3)), layer


def standardised(mean):
    layer, pattern = eg.nn.WSConv2d(16, 16, 3, bias=False), torch.randn(16, 4, 4)
    return layer(near(0, 16, 4, 4) + mean * pattern).sum((1, 2, 3)), layer


def table(mean, tied=False):
    """All samples look up row 0, some twice. Few look up the others."""
    layer, tokens = nn.Embedding(40, 24), torch.randint(1, 40, (SAMPLES, 3))
    tokens[:, 0], tokens[:2, 1] = 0, 0
    values = near(mean, 3, 24)
    values[:2, :2] /= 2
    losses = (layer(tokens) * values).sum((1, 2))
    return (losses + F.linear(near(mean, 24), layer.weight).sum(1) if tied else losses), layer


def ragged(mean):
    layer, owners = nn.Linear(24, 24, bias=False), torch.arange(SAMPLES + 3) % SAMPLES
    rows = (mean + 0.1 * torch.randn(len(owners), 24)) / owners.bincount()[owners, None]
    return torch.zeros(SAMPLES).index_add(0, owners, layer(rows).sum(1)), layer


def bias(mean):
    layer = nn.ParameterList([torch.zeros(24)])
    return (layer[0] * near(mean, 24)).sum(1), layer


FORMS = {
    "one outer product": linear,
    "outer products": lambda mean: linear(mean, 3),
    "written convolution": lambda mean: convolution(mean, 2),
    "patches": lambda mean: convolution(mean, 32),
    "standardised": standardised,
    "rows": table,
    "tied": lambda mean: table(mean, tied=True),
    "ragged": ragged,
    "dense": bias,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mean", [0, 0.3, 1, 10, 1000])
def test_a_large_mean_costs_no_more_digits_than_the_gradients_have(form, mean):
    losses, model = FORMS[form](mean)
    (rows,) = one_pass_per_loss(losses, dict(model.named_parameters())).values()
    (found,) = eg.per_sample(losses, model).variance().values()
    deviation, rounding = rows.double().std(0, correction=0), 2e-6 * rows.abs().max().item()
    torch.testing.assert_close(found.double().sqrt(), deviation, rtol=1e-4, atol=rounding)


def test_the_variance_of_a_linear_layer_on_inputs_near_a_thousand():
    layer, x = nn.Linear(4, 1), 1000 + 0.1 * torch.randn(4096, 4)
    found = eg.per_sample(layer(x)[:, 0], layer).variance()["weight"][0]
    torch.testing.assert_close(found.double(), x.double().var(0, correction=0), rtol=1e-5, atol=0)


def test_a_mean_whose_square_overflows():
    layer, x = nn.Linear(4, 4, bias=False), 1e20 * (1 + 1e-3 * torch.randn(8, 4))
    found = eg.per_sample(layer(x).sum(1), layer).variance()["weight"][0]
    torch.testing.assert_close(found.double(), x.double().var(0, correction=0), rtol=1e-4, atol=0)

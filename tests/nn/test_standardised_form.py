"""Per-sample gradients stay factored through weight standardisation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.nn import WSConv1d, WSConv2d, WSConv3d
from eachgrad.nn.functional import standardize_weight
from tests.gradients.battery import assert_case_exact, losses_of
from tests.zoo.cases import floats, make_case, parameter


class Formula(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, parameter(*shape)

    def forward(self, x):
        return self.function(x, self.weight)


def formula(function, shape, input_shape):
    return lambda: make_case(Formula(function, *shape), floats(*input_shape))


def transposed(x, weight):
    return F.conv_transpose2d(x, standardize_weight(weight), None, 2, 1, 1, groups=2, dilation=2)


def frames(x, weight):
    return F.conv1d(x.flatten(0, 1), standardize_weight(weight)).unflatten(0, x.shape[:2])


def reused(x, weight):
    return F.conv1d(F.conv1d(x, standardize_weight(weight)).tanh(), weight)


PROJECTED = {
    "plain": lambda: make_case(WSConv2d(3, 4, 3, padding=1), floats(3, 4, 5)),
    "gain, large eps": lambda: make_case(WSConv1d(3, 4, 3, gain=-0.3, eps=0.5), floats(3, 9)),
    "groups": lambda: make_case(WSConv2d(4, 6, 2, 2, 1, 2, groups=2), floats(4, 6, 7)),
    "3d": lambda: make_case(WSConv3d(2, 3, 2), floats(2, 3, 4, 3)),
    "mostly removed": lambda: make_case(WSConv2d(3, 4, 3), floats(3, 4, 5) + 30),
    "transposed": formula(transposed, (4, 3, 2, 2), (4, 3, 4)),
    "frames": formula(frames, (4, 3, 2), (2, 3, 6)),
}
OTHERS = {
    "many positions": lambda: make_case(WSConv2d(2, 3, 3), floats(2, 14, 14)),
    "linear": formula(lambda x, w: F.linear(x, standardize_weight(w)), (4, 3), (2, 3)),
    "reused": formula(reused, (3, 3, 2), (3, 6)),
    "over the kernel": formula(lambda x, w: F.conv1d(x, F.layer_norm(w, [4])), (2, 3, 4), (3, 6)),
    "own scale": formula(
        lambda x, w: F.conv1d(x, F.layer_norm(w, [3, 2], w[0], w[1])), (2, 3, 2), (3, 6)
    ),
    "checkpoint": formula(
        lambda x, w: checkpoint(reused, x, w, use_reentrant=False), (3, 3, 2), (3, 6)
    ),
}


@pytest.mark.parametrize("name", PROJECTED | OTHERS)
def test_every_quantity_is_exact(name):
    case = (PROJECTED | OTHERS)[name]()
    kernel = eg.explain(losses_of(case), case.model).parameters["weight"].kernel
    assert kernel.endswith("+ projection") == (name in PROJECTED)
    assert_case_exact(case)
    nn.init.normal_(case.model.weight, mean=5)
    assert_case_exact(case)


@pytest.mark.parametrize("offset", [0, 1, 3, 100, 1e4, 1e6])
def test_clipping_bounds_a_gradient_that_standardisation_almost_removes(offset):
    layer, x = WSConv2d(16, 8, 3, bias=False), torch.randn(6, 16, 4, 4) + offset
    grads = eg.per_sample((layer(x) * torch.randn(6, 8, 2, 2)).sum((1, 2, 3)), layer)
    for weights in torch.diag(1 / grads.norms()):
        assert 0.3 < grads.sum(weights)["weight"].norm() < 1 + 1e-4


def test_a_nan_stays_with_its_sample():
    layer, x = WSConv2d(3, 4, 3), torch.randn(4, 3, 5, 5)
    clean = eg.clipped_sum(layer(x[1:]).square().sum((1, 2, 3)), layer, 1.0)
    x[0, 0, 0, 0] = torch.nan
    spoilt = eg.clipped_sum(layer(x).square().sum((1, 2, 3)), layer, 1.0)
    assert spoilt.norms[0].isnan()
    torch.testing.assert_close(spoilt.norms[1:], clean.norms)
    torch.testing.assert_close(spoilt.grads, clean.grads)

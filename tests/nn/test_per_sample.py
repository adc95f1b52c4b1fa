"""Per-sample gradients through the layers: exact, with no probe and no generic path."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import eachgrad as eg
from tests.gradients.battery import assert_exact, in_dtype, losses_of, slow_parts
from tests.nn.models import Generator, generator_inputs
from tests.zoo import N, oracle
from tests.zoo.cases import floats, make_case


class Penalised(nn.Module):
    """The output, and its gradient with respect to one input, as R1 and path length need."""

    def __init__(self, model, index):
        super().__init__()
        self.model, self.index = model, index

    @torch.enable_grad()
    def forward(self, *inputs):
        inputs = [tensor.detach() for tensor in inputs]
        varied = inputs[self.index].requires_grad_()
        output = self.model(*inputs)
        (slope,) = torch.autograd.grad(output.sin().sum(), varied, create_graph=True)
        return torch.cat([output.flatten(1), slope.flatten(1)], 1)


class Frames(nn.Module):
    """Folds two frames of each sample into the batch, and uses one layer twice."""

    def __init__(self):
        super().__init__()
        self.norm = eg.nn.GroupNorm(2, 6, activation="silu")

    def forward(self, x):
        return self.norm(self.norm(x.flatten(0, 1))).unflatten(0, x.shape[:2])


def critic(activation="silu", **options):
    norm = eg.nn.GroupNorm(2, 6, activation=activation, **options)
    return nn.Sequential(eg.nn.WSConv2d(2, 6, 3), norm, nn.Conv2d(6, 2, 1))


def images(memory_format=torch.contiguous_format):
    return floats(2, 6, 7).contiguous(memory_format=memory_format)


def styled_inputs():
    return generator_inputs(N, dtype=torch.float64)


CASES = {
    "silu": lambda: make_case(critic(), images()),
    "relu, channels-last": lambda: make_case(critic("relu"), images(torch.channels_last)),
    "no affine": lambda: make_case(critic(None, affine=False), images()),
    "no bias": lambda: make_case(critic(bias=False), images()),
    "as many channels as samples": lambda: make_case(eg.nn.GroupNorm(1, N), floats(N)),
    "frames": lambda: make_case(Frames(), floats(2, 6, 5)),
    "R1": lambda: make_case(Penalised(critic(), 0), images()),
    "R1, relu": lambda: make_case(Penalised(critic("relu"), 0), images(torch.channels_last)),
    "generator": lambda: make_case(Generator(), *styled_inputs()),
    "path length": lambda: make_case(Penalised(Generator(), 1), *styled_inputs()),
    "1d": lambda: make_case(eg.nn.ModulatedConv1d(2, 3, 3, up=3, down=2), floats(2, 6), floats(2)),
    "3d": lambda: make_case(
        eg.nn.ModulatedConv3d(2, 3, 2, 4, up=2, resample_filter=None), floats(2, 2, 3, 2), floats(4)
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", CASES)
def test_exact_and_on_the_fast_rules(name, dtype, tolerance):
    exact = CASES[name]()
    case = in_dtype(exact, dtype)
    losses = losses_of(case)
    assert slow_parts(losses, case.model) == []
    assert_exact(eg.per_sample(losses, case.model), oracle(exact), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_under_autocast(dtype, tolerance):
    exact = CASES["generator"]()
    case = in_dtype(exact, torch.float32)
    with torch.autocast("cpu", dtype):
        losses = losses_of(case)
    assert slow_parts(losses, case.model) == []
    assert_exact(eg.per_sample(losses, case.model), oracle(exact), tolerance)


def test_a_nan_stays_with_its_sample():
    case = in_dtype(CASES["silu"](), torch.float32)
    expected = eg.per_sample(losses_of(case), case.model).norms()
    spoilt = case.inputs[0].index_fill(0, torch.tensor(2), torch.nan)
    norms = eg.per_sample(losses_of(replace(case, inputs=(spoilt,))), case.model).norms()
    expected[2] = torch.nan
    torch.testing.assert_close(norms, expected, equal_nan=True)

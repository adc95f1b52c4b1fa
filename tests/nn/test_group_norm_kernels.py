"""The tuned kernels against their stock twin and the definition."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eachgrad as eg
from eachgrad.kernels.cpu import group_norm as tuned
from eachgrad.kernels.stock import group_norm as stock
from eachgrad.kernels.switch import forced_lanes
from eachgrad.nn.functional import group_norm
from tests.nn import definitions
from tests.nn.definitions import assert_near

ACTIVATIONS = [None, "relu", "silu"]
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["planar", "channels-last"])


def draw(shape, channels_last=False):
    """x, weight, bias and the output's gradient."""
    x, grad = (stock.packed(torch.randn(shape), channels_last) for _ in range(2))
    return x, torch.randn(shape[1]), torch.randn(shape[1]), grad


def results(function, groups, activation, x, weight, bias, grad):
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    output = function(inputs[0], groups, *inputs[1:], activation=activation)
    return output.detach(), *torch.autograd.grad(output, inputs, grad.to(output.dtype))


def assert_matches_definition(groups, activation, tensors, tolerance):
    actual = results(group_norm, groups, activation, *tensors)
    expected = results(definitions.group_norm, groups, activation, *(t.double() for t in tensors))
    for own, true in zip(actual, expected, strict=True):
        assert_near(own, true, tolerance)


@st.composite
def shapes(draw):
    groups, size = draw(st.integers(1, 5)), draw(st.lists(st.integers(1, 9), max_size=3))
    return groups, (draw(st.integers(1, 3)), groups * draw(st.integers(3, 9)), *size)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@settings(max_examples=60)
@given(shapes(), st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans())
def test_kernels_match_their_twin(lanes, problem, activation, channels_last, grad_channels_last):
    torch.manual_seed(0)
    groups, shape = problem
    x, weight, bias, grad = draw(shape, channels_last)
    grad = stock.packed(grad, grad_channels_last)
    rows = weight.expand(shape[:2]), bias[:, None].repeat(1, shape[0]).T
    with forced_lanes(lanes):
        output, statistics = tuned.forward(x, *rows, groups, 1e-3, activation)
        grads = tuned.backward(grad, x, *rows, statistics, activation)
    assert_near(output, stock.forward(x, weight, bias, groups, 1e-3, activation), 1e-5)
    twins = stock.backward(grad, x, *rows, groups, 1e-3, activation)
    for own, twin in zip(grads, twins, strict=True):
        assert_near(own, twin, 2e-5)


@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(2, 36, 37, 41), (1, 4, 300_001), (3, 64, 2, 2), (5, 48)])
def test_many_blocks_and_few_positions(shape, activation, channels_last):
    assert_matches_definition(4, activation, draw(shape, channels_last), 5e-6)


@LAYOUTS
@pytest.mark.parametrize(
    ("mean", "deviation"), [(1.9, 1), (30, 1), (1e3, 1), (-1e6, 1), (1e21, 1e16), (7, 1e-5)]
)
def test_a_large_mean_costs_no_accuracy(mean, deviation, channels_last):
    x, *rest = draw((2, 12, 23, 29), channels_last)
    x[:, 3:].mul_(deviation).add_(mean)  # the first group stays near zero
    assert_matches_definition(4, "silu", (x, *rest), 5e-6)


@LAYOUTS
@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_a_constant_input_gives_the_bias(value, channels_last):
    x, weight, bias, _ = draw((2, 6, 33, 35), channels_last)
    assert_near(group_norm(x.fill_(value), 2, weight, bias), bias[:, None, None].expand_as(x), 1e-6)


@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_group_only(poison, activation, channels_last):
    x, *rest = draw((3, 6, 5, 3), channels_last)
    clean = results(group_norm, 2, activation, x, *rest)
    x[1, 0, 0, 0] = poison
    for spoilt, expected in zip(
        results(group_norm, 2, activation, x, *rest)[:2], clean, strict=False
    ):
        assert spoilt[1, :3].isnan().all()
        spoilt[1, :3] = expected[1, :3]
        assert torch.equal(spoilt, expected)


def test_silu_is_right_far_from_zero():
    x, _, bias, grad = draw((2, 4, 50))
    assert_matches_definition(2, "silu", (x, torch.tensor([30, -200, 1e4, 1e8]), bias, grad), 1e-5)


@LAYOUTS
def test_neither_threads_nor_company_change_a_bit(channels_last):
    x, weight, bias, grad = draw((3, 96, 24, 24), channels_last)
    x[:, :16] += 100
    expected = results(group_norm, 6, "silu", x, weight, bias, grad)
    threads = torch.get_num_threads()
    try:
        for count in (2, 3, 5):
            torch.set_num_threads(count)
            together = results(group_norm, 6, "silu", x, weight, bias, grad)
            alone = results(group_norm, 6, "silu", x[1:2], weight, bias, grad[1:2])
            for index in range(2):
                assert torch.equal(together[index], expected[index])
                assert torch.equal(alone[index], expected[index][1:2])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_are_rounded_once(dtype, monkeypatch):
    for channels_last, activation in itertools.product([False, True], ACTIVATIONS):
        x, weight, bias, grad = draw((2, 44, 7, 11), channels_last)
        x, grad = x.mul_(3).add_(200).to(dtype), grad.to(dtype)
        x[0, 0, 0, 0], weight[-2:], bias[-1] = torch.nan, torch.tensor([1e5, 1e-6]), 0
        wide = results(group_norm, 4, activation, x.float(), weight, bias, grad.float())
        narrow = results(group_norm, 4, activation, x, weight, bias, grad)
        torch.testing.assert_close(narrow[0], wide[0].to(dtype), rtol=0, atol=0, equal_nan=True)
        assert_near(narrow[1][:, 11:33], wide[1][:, 11:33], 2 * torch.finfo(dtype).eps)
        assert_near(narrow[2][11:], wide[2][11:], 1e-6)

    monkeypatch.setattr(tuned, "is_readable", lambda dtype: dtype == torch.float32)
    converted = results(group_norm, 4, activation, x, weight, bias, grad)
    for own, expected in zip(converted[:2], wide, strict=False):
        torch.testing.assert_close(own, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_size_and_the_switch_choose_the_kernel(monkeypatch):
    monkeypatch.undo()
    x = torch.randn(2, 4, 30_000, requires_grad=True)
    assert group_norm(x[:1], 2).grad_fn.name() == "NativeGroupNormBackward0"
    assert group_norm(x, 2).grad_fn.name() == "TunedGroupNormBackward"
    with eg.tuned_kernels(False):
        assert group_norm(x, 2).grad_fn.name() == "NativeGroupNormBackward0"

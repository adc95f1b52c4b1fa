from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eachgrad.kernels import gram, waiting
from eachgrad.kernels.cpu import gram as host
from eachgrad.kernels.switch import forced_lanes


def dense(left, right):
    return (left.double().mT @ right.double()).square().sum((1, 2))


def always_tuned():
    return mock.patch.object(host, "suits", return_value=True)


def cancelling(gap, copies, dtype):
    """Large outer products that cancel in pairs, up to a share `gap` of their size."""
    left, right = torch.randn(2, 40, 1, 24, dtype=dtype) * 100
    left = torch.cat([left, -left * (1 + gap * torch.randn_like(left))], 1)
    return left.repeat(1, copies, 1), right.repeat(1, 2 * copies, 1)


@pytest.mark.parametrize("positions", [0, 1, 2, 33])
@pytest.mark.parametrize("samples", [0, 3])
def test_agrees_with_the_dense_norm(samples, positions):
    left, right = torch.randn(samples, positions, 7), torch.randn(samples, positions, 5)
    torch.testing.assert_close(gram.squared_norms(left, right), dense(left, right).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [0, 1e-9, 1e-6, 1e-4, 1e-2, 3e-2, 1e-1])
@pytest.mark.parametrize("copies", [1, 50])
@pytest.mark.parametrize("branching", [True, False])
def test_cancellation_never_understates(dtype, gap, copies, branching):
    left, right = cancelling(gap, copies, dtype)
    with mock.patch.object(waiting, "mends_exactly", return_value=branching):
        assert (gram.squared_norms(left, right) >= (1 - 1e-3) * dense(left, right)).all()


def test_cancellation_keeps_its_digits_on_the_cpu():
    left, right = cancelling(1e-3, 1, torch.float32)
    actual = gram.squared_norms(left, right).double()
    torch.testing.assert_close(actual, dense(left, right), rtol=1e-2, atol=0)


def test_factors_that_overflow_only_when_squared():
    left, right = torch.randn(2, 3, 4) * 1e25, torch.randn(2, 3, 4) * 1e-25
    actual = gram.squared_norms(left, right).double()
    torch.testing.assert_close(actual, dense(left, right), rtol=1e-5, atol=0)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(
    samples=st.integers(1, 3),
    positions=st.integers(2, 21),
    widths=st.tuples(st.integers(1, 40), st.sampled_from([1, 384, 385, 1100])),
    turned=st.booleans(),
)
def test_the_tuned_kernel_at_every_vector_width(lanes, samples, positions, widths, turned):
    left, right = (torch.randn(positions, samples, w + 3).transpose(0, 1) for w in widths)
    left[..., -3:] = right[..., -3:] = torch.nan  # beyond what it may read
    left, right = left[..., :-3], right[..., :-3]
    right = right.mT.contiguous().mT if turned else right
    with forced_lanes(lanes), always_tuned():
        actual = gram.squared_norms(left, right).double()
    torch.testing.assert_close(actual, dense(left, right), rtol=1e-4, atol=0)


@pytest.mark.parametrize("gap", [0, 1e-6, 1e-4, 1e-2, 1e-1])
def test_the_tuned_kernel_is_guarded_and_keeps_a_nan_in_its_sample(gap):
    left, right = cancelling(gap, 5, torch.float32)
    left[1, 2, 3] = torch.nan
    with always_tuned():
        enough = gram.squared_norms(left, right) >= (1 - 1e-3) * dense(left, right)
    assert (~enough).nonzero().flatten().tolist() == [1]

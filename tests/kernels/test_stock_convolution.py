from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from eachgrad.kernels import convolution, gram, tuned_kernels
from eachgrad.kernels.cpu import gram as host
from eachgrad.kernels.stock import convolution as stock
from tests.kernels.oracle import (
    assert_near,
    channels_last,
    check_every_quantity,
    one_at_a_time,
    problem,
)

METHODS = [stock.PRODUCT, stock.LOOP, stock.GROUPED]


@st.composite
def problems(draw):
    dims, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def per_dim(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    kernel, stride, padding, dilation = per_dim(1, 3), per_dim(1, 3), per_dim(0, 2), per_dim(1, 2)
    size = [d * (k - 1) + more for d, k, more in zip(dilation, kernel, per_dim(1, 4), strict=True)]
    widths = [groups * draw(st.integers(1, 9)) for _ in range(2)]
    samples = draw(st.integers(0, 4))
    x, g, geometry = problem(samples, *widths, size, kernel, stride, padding, dilation, groups)
    if draw(st.booleans()):  # as behind a transposed convolution with output padding
        g = g[..., : max(1, g.shape[-1] - 1)]
    x, g = (channels_last(t) if draw(st.booleans()) else t for t in (x.double(), g.double()))
    return x, g, geometry


@pytest.mark.parametrize("method", METHODS)
@given(case=problems(), chunk=st.sampled_from([1, 500, 1 << 20]))
def test_every_method_agrees_with_one_sample_at_a_time(method, case, chunk):
    with mock.patch.multiple(stock, dense_method=lambda *_: method, _CHUNK=chunk):
        check_every_quantity(*case, tolerance=1e-12)


@given(case=problems())
def test_gram_norms_agree_with_one_sample_at_a_time(case):
    assert_near(gram.patch_norms(*case), one_at_a_time(*case).square().flatten(1).sum(1), 1e-12)


@pytest.mark.parametrize("tuned", [False, True])
@settings(max_examples=60)
@given(case=problems())
def test_gram_norms_from_the_pixels_agree_too(tuned, case):
    x, g, geometry = case
    assume(len(x))
    with (
        mock.patch.object(stock, "patch_gram_costs", return_value=(1, 0)),
        mock.patch.object(host, "suits", return_value=tuned),
    ):
        norms = gram.patch_norms(x.float(), g.float(), geometry)
    assert_near(norms, one_at_a_time(*case).square().flatten(1).sum(1))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [(2, 2), (9, 9)])
def test_a_nan_stays_in_its_sample(method, size):
    x, g, geometry = problem(3, 6, 8, size)
    x, g = x.double(), g.double()
    expected = convolution.squared_norms(x, g, geometry)
    x[1, 0, 0, 0] = expected[1] = torch.nan
    with mock.patch.object(stock, "dense_method", return_value=method):
        actual = convolution.squared_norms(x, g, geometry)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_stride_may_step_over_the_whole_input():
    x, g, geometry = problem(2, 1, 1, (1,), kernel=1, stride=3, padding=2)
    check_every_quantity(x, g[..., :1], geometry)


@pytest.mark.parametrize("size", [(2, 2), (64, 64)])
@tuned_kernels(False)
def test_other_devices_never_loop_over_samples_or_read_values(size):
    """A meta tensor has no values, so any synchronisation with the host would raise."""
    x, g, geometry = problem(5, 16, 16, size)
    x, g, keep = x.to("meta"), g.to("meta"), torch.ones(geometry.weight_shape, device="meta") > 0
    with mock.patch.object(stock, "_summed", wraps=stock._summed) as kernel:
        assert convolution.squared_norms(x, g, geometry, keep).shape == (5,)
    assert kernel.call_count == 1
    assert convolution.squared_norms(x, g, geometry).shape == (5,)
    assert convolution.weight_grads(x, g, geometry).shape == (5, *geometry.weight_shape)
    assert convolution.sum_of_squares(x, g, geometry).shape == geometry.weight_shape
    assert convolution.weighted_sum(x, g, geometry, x.new_ones(5)).shape == geometry.weight_shape

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eachgrad.kernels import channel_sums, tuned_kernels
from eachgrad.kernels.switch import forced_lanes
from tests.kernels.oracle import assert_near, channels_last

LAYOUTS = st.sampled_from([torch.Tensor.contiguous, channels_last, lambda t: t.mT.contiguous().mT])


@pytest.mark.parametrize("lanes", [None, 4, 8, 16])
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 35)),
    size=st.sampled_from([(), (1,), (7,), (3, 5), (4, 4, 4), (47, 61)]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    shared_mean=st.booleans(),
)
def test_agrees_with_float64_despite_a_large_mean(lanes, shape, size, layouts, shared_mean):
    x, g = torch.randn(*shape, *size) + 1e4, torch.randn(*shape, *size)
    mean = torch.randn(shape[shared_mean:]) + 1e4
    with (
        torch.no_grad(),
        tuned_kernels(lanes is not None),
        forced_lanes(lanes),
        mock.patch.object(channel_sums, "_WORTH_COMPILING", 1),
    ):
        products, grads = channel_sums.channel_sums(layouts[0](x), layouts[1](g), mean)
    x, g = (tensor.double().reshape(*shape, -1) for tensor in (x, g))
    assert_near(products, ((x - mean[..., None]) * g).sum(2))
    assert_near(grads, g.sum(2))

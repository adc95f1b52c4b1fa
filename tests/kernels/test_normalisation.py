from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eachgrad.kernels import normalisation, tuned_kernels
from eachgrad.kernels.cpu import normalisation as host
from eachgrad.kernels.switch import forced_lanes
from tests.kernels.oracle import assert_near, channels_last

LAYOUTS = st.sampled_from([torch.Tensor.contiguous, channels_last, lambda t: t.mT.contiguous().mT])


@contextmanager
def vectors_of(lanes):
    """None stands for the stock kernels."""
    smallest = mock.patch.object(host, "_WORTH_COMPILING", 1)
    with tuned_kernels(lanes is not None), forced_lanes(lanes), smallest:
        yield


@pytest.mark.parametrize("lanes", [None, 4, 8, 16])
@given(
    samples=st.integers(1, 3),
    groups=st.integers(1, 12),
    per_group=st.integers(1, 3),
    size=st.sampled_from([(), (1,), (7,), (3, 5), (4, 4, 4), (47, 61)]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
)
def test_group_sums_keep_their_digits_at_a_large_mean(
    lanes, samples, groups, per_group, size, layouts
):
    x, g = torch.randn(2, samples, groups * per_group, *size)
    x, mean, scale = x + 1e4, torch.randn(samples, groups) + 1e4, torch.rand(samples, groups)
    with vectors_of(lanes):
        products, grads = normalisation.channel_sums(layouts[0](x), layouts[1](g), mean, scale)
    x, g = (tensor.double().reshape(samples, groups, per_group, -1) for tensor in (x, g))
    assert_near(products, (((x - mean[..., None, None]) * g).sum(3) * scale[..., None]).flatten(1))
    assert_near(grads, g.sum(3).flatten(1))


@pytest.mark.parametrize("lanes", [None, 4, 8, 16])
@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 40)), layout=LAYOUTS)
def test_layer_sums_keep_their_digits_at_a_large_mean(lanes, shape, layout):
    x, g = torch.randn(shape) + 1e4, torch.randn(shape)
    mean, scale = torch.randn(*shape[:2], 1) + 1e4, torch.rand(*shape[:2], 1)
    with vectors_of(lanes):
        products, grads = normalisation.layer_sums(layout(x), layout(g), mean, scale)
    assert_near(products, ((x.double() - mean) * scale * g).sum(1))
    assert_near(grads, g.double().sum(1))

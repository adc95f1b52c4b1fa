import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from eachgrad.kernels import pooling
from eachgrad.kernels.switch import forced_lanes
from tests.kernels.oracle import channels_last

FEW_VALUES = torch.tensor([-torch.inf, -torch.inf, -1.0, 0.0, -0.0, 2.0, torch.inf, torch.nan])
FILLINGS = [
    torch.randn,
    lambda shape: torch.randn(shape).relu(),
    lambda shape: torch.full(shape, -torch.inf),
    lambda shape: FEW_VALUES[torch.randint(len(FEW_VALUES), shape)],
]


@pytest.mark.parametrize("lanes", [4, 8, 16])
@settings(max_examples=40)
@given(
    st.sampled_from([(), (1,), (3,)]),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 4, 8, 9, 16, 35])),
    st.sampled_from(FILLINGS),
    st.sampled_from([torch.Tensor.contiguous, channels_last]),
)
def test_the_gradient_goes_where_torch_sends_it(lanes, depth, size, filling, layout):
    x = filling((2, 3, *(2 * side for side in depth + size))).requires_grad_()
    pooled = (F.max_pool3d if depth else F.max_pool2d)(x, 2)
    g = torch.randn_like(pooled)
    g[0, 0] = torch.inf
    (expected,) = torch.autograd.grad(pooled, x, g)
    with forced_lanes(lanes):
        assert torch.equal(pooling.input_grads(layout(g), layout(x.detach())), expected)

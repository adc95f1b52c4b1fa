"""Each Triton kernel against its stock twin and against float64."""

import pytest
import torch
from hypothesis import given, settings
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("triton")

from tests.device.cases import CASES, DTYPES
from tests.kernels.oracle import assert_near, check_every_quantity
from tests.kernels.test_stock_convolution import problems


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_and_its_twin_match_float64(case, dtype, device):
    call = CASES[case](dtype)
    expected = tree_leaves(call.definition())
    for kernel in (call.kernel.tuned, call.kernel.twin):
        found = tree_leaves(kernel(*on(device, call.arguments)))
        for ours, theirs in zip(found, expected, strict=True):
            assert_near(ours, theirs, max(2e-5, torch.finfo(ours.dtype).eps))


@settings(max_examples=12)
@given(case=problems())
def test_any_convolution_gives_every_quantity(case, device):
    x, g, geometry = case
    check_every_quantity(x.float().to(device), g.float().to(device), geometry, tolerance=2e-5)

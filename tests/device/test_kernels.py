"""Each Triton kernel against its stock twin and against float64."""

import pytest
import torch
from hypothesis import given, settings
from torch.utils._pytree import tree_leaves, tree_map_only

import eachgrad as eg
from eachgrad.nn import _tuned_group_norm

pytest.importorskip("triton")

from tests.device.cases import CASES, DTYPES
from tests.kernels.oracle import assert_near, channels_last, check_every_quantity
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


@settings(max_examples=8)
@given(case=problems())
def test_any_convolution_gives_every_quantity(case, device):
    x, g, geometry = case
    check_every_quantity(x.float().to(device), g.float().to(device), geometry, tolerance=2e-5)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    "view",
    [lambda x: x.chunk(2, 1)[1], lambda x: x[..., 1:-1], lambda x: x[::2], torch.Tensor.detach],
)
def test_the_group_norm_layer_takes_views_with_gaps(layout, view, device, monkeypatch):
    monkeypatch.setattr(_tuned_group_norm, "FEWEST_VALUES", 1)
    whole = layout(torch.randn(3, 8, 5, 6, device=device))
    x, exact = view(whole).requires_grad_(), view(whole).double().cpu().requires_grad_()
    out, grad = eg.nn.functional.group_norm(x, 2), torch.randn(x.shape[:-1])[..., None]
    expected = torch.nn.functional.group_norm(exact, 2)
    assert "TunedGroupNorm" in out.grad_fn.name()
    assert_near(out.detach(), expected.detach(), 1e-5)
    (found,) = torch.autograd.grad(out, x, grad.to(device).expand_as(x))
    assert_near(found, *torch.autograd.grad(expected, exact, grad.double().expand_as(x)), 1e-5)

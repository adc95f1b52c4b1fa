"""The zoo on the device's routes, against each sample alone in float64 on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import eachgrad as eg
from eachgrad.kernels import routes
from tests import zoo
from tests.gradients.battery import assert_close, in_dtype, joined, losses_of, random_masks

CASES = zoo.CASES | zoo.RAGGED
# Small weights are always written out, so these are made to take the other routes too.
WEIGHTS = [name for name in CASES if "conv" in name or "tied" in name or "attention" in name][::2]


def moved(case, device, dtype=torch.float32):
    case = in_dtype(case, dtype)
    inputs, targets = tree_map_only(
        torch.Tensor, lambda x: x.to(device), (case.inputs, case.targets)
    )
    return replace(case, model=case.model.to(device), inputs=inputs, targets=targets)


def check_clipped_sum(name, device, masked, dtype=torch.float32):
    case = CASES[name]()
    expected = zoo.oracle(case)
    keep = random_masks(expected) if masked else None
    rows = joined(expected, 1) * (joined(keep) if masked else 1)
    bound, case = float(rows.norm(dim=1).median()), moved(case, device, dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = eg.clipped_sum(losses_of(case), case.model, bound, keep=keep)
    assert_close(result.norms.cpu(), rows.norm(dim=1), 1e-4)
    assert_close(joined(result.grads).cpu(), (bound / rows.norm(dim=1)).clamp(max=1) @ rows, 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_float32(name, device):
    check_clipped_sum(name, device, masked=len(name) % 2)


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("route", [routes.Route.GRAM, routes.Route.RECOMPUTED])
def test_the_route_changes_nothing(name, route, device, monkeypatch):
    monkeypatch.setattr(routes, "cheapest", lambda *_: route)
    check_clipped_sum(name, device, masked=False)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tuned"), [(torch.float32, False), (torch.float64, True)])
def test_stock_kernels(name, dtype, tuned, device):
    with eg.tuned_kernels(tuned):
        check_clipped_sum(name, device, masked=not len(name) % 2, dtype=dtype)


@pytest.mark.parametrize("name", CASES)
def test_under_autocast_norms_and_sums_are_of_the_same_values(name, device):
    if "lstm" in name and device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("torch's own LSTM needs bfloat16 instructions under autocast")
    case = moved(CASES[name](), device)
    if name == "mixture_of_experts":
        case.model.forward = lambda x: type(case.model).forward(case.model, x.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        losses = losses_of(case)
    grads = eg.per_sample(losses, case.model, retain_graph=True)
    rows, weights = joined(grads.stack(), 1), torch.rand(len(losses), device=device)
    assert_close(grads.norms(), rows.norm(dim=1), 1e-5)
    assert_close(joined(grads.sum(weights)), weights.double() @ rows, 1e-5)
    plain = torch.autograd.grad(
        losses.sum(), list(zoo.trainable(case.model).values()), materialize_grads=True
    )
    assert_close(rows.sum(0), joined(dict(enumerate(plain))), 0.05)

"""One oracle, every case, every quantity."""

from dataclasses import replace

import pytest
import torch

import eachgrad as eg
from eachgrad.forms import base
from eachgrad.graph import derive
from eachgrad.rules import registry
from tests import zoo
from tests.gradients.battery import (
    assert_case_exact,
    assert_close,
    assert_exact,
    assert_losses_exact,
    first_samples,
    in_dtype,
    joined,
    losses_of,
    random_masks,
    slow_parts,
)
from tests.zoo import MIXING, N, oracle

CASES = zoo.CASES | zoo.RAGGED
every_case = pytest.mark.parametrize("name", CASES)
NEED_A_PROBE = {"custom_function"}


@every_case
def test_agrees_with_one_sample_at_a_time(name):
    assert_case_exact(CASES[name]())


@every_case
def test_float32(name):
    case = CASES[name]()
    single = in_dtype(case, torch.float32)
    grads = eg.per_sample(losses_of(single), single.model)
    assert {value.dtype for value in grads.sum().values()} == {torch.float32}
    assert_exact(grads, oracle(case), 1e-4)


@every_case
def test_one_sample(name):
    assert_case_exact(first_samples(CASES[name](), 1))


@every_case
def test_bfloat16_autocast(name):
    case = in_dtype(CASES[name](), torch.float32)
    if name == "lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("torch's own LSTM needs bfloat16 instructions under autocast")
    if name == "mixture_of_experts":
        case.model.forward = lambda x: type(case.model).forward(case.model, x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        losses = losses_of(case)
        grads = eg.per_sample(losses, case.model, retain_graph=True)
        norms, stack = grads.norms(), joined(grads.stack(), 1)
    assert norms.dtype == torch.float32
    assert_close(norms, stack.norm(dim=1), 1e-5)  # Nothing is added up in bfloat16.
    assert eg.check(losses, case.model, tolerance=0.25) >= 0


@every_case
def test_chunk_size_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 50)
    assert_case_exact(CASES[name]())


@every_case
def test_the_probe_and_the_generic_path_alone_are_exact(name, monkeypatch):
    monkeypatch.setattr(derive, "_DERIVATIONS", {})
    monkeypatch.setattr(derive, "_ROUTES", {})
    monkeypatch.setattr(registry, "_RULES", {})
    assert_case_exact(CASES[name]())


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_A_PROBE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_usual_models_need_no_probe_and_no_generic_path(name, dtype):
    case = in_dtype(CASES[name](), dtype)
    for count in (2, 3, N):
        assert slow_parts(losses_of(first_samples(case, count)), case.model) == []


@every_case
@pytest.mark.parametrize("masked", [False, True])
def test_clipped_sum(name, masked):
    case = CASES[name]()
    expected = oracle(case)
    keep = random_masks(expected) if masked else None
    rows = joined(expected, 1) * (joined(keep) if masked else 1)
    bound = float(rows.norm(dim=1).median())
    result = eg.clipped_sum(losses_of(case), case.model, bound, keep=keep)
    assert_close(result.norms, rows.norm(dim=1), 1e-9)
    assert_close(joined(result.grads), (bound / rows.norm(dim=1)).clamp(max=1) @ rows, 1e-9)
    assert all(parameter.grad is None for parameter in case.model.parameters())


@every_case
def test_reading_through_a_mask_leaves_the_gradients_as_they_were(name):
    case = first_samples(in_dtype(CASES[name](), torch.float32), 2)
    grads = eg.per_sample(losses_of(case), case.model)
    before = grads.stack()
    keep = random_masks(before)
    masked = grads.masked(keep)
    for read in (masked.sum, masked.norms, masked.sum_of_squares, masked.variance):
        read()
    assert_close(joined(masked.stack(), 1), joined(before, 1) * joined(keep), 1e-6)
    assert_close(joined(grads.stack(), 1), joined(before, 1), 1e-6)


@every_case
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e200])
@pytest.mark.parametrize("place", ["input", "loss"])
def test_one_bad_sample_reaches_no_other(name, poison, place):
    case = CASES[name]()
    rows = joined(oracle(case), 1)
    factors = torch.ones(N, dtype=torch.float64)
    if place == "loss" or not case.inputs[0].is_floating_point():
        factors[2] = poison
    else:
        spoiled = case.inputs[0].clone()
        spoiled[2] *= poison
        case = replace(case, inputs=(spoiled, *case.inputs[1:]))
    grads = eg.per_sample(losses_of(case) * factors, case.model)
    others = torch.arange(N) != 2
    assert_close(grads.norms()[others], rows[others].norm(dim=1), 1e-9)
    assert_close(joined(grads.stack(), 1)[others], rows[others], 1e-9)
    assert_close(joined(grads.sum(others.double())), rows[others].sum(0), 1e-9)
    if poison != poison:
        assert grads.norms()[2].isnan()


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("chunk", [50, base.CHUNK_VALUES])
def test_interacting_samples_get_each_loss_its_gradient(name, chunk, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", chunk)
    case = MIXING[name]()
    assert_losses_exact(losses_of(case), case.model)

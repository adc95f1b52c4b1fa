"""On a release newer than those tested, what disagrees with autograd is withdrawn."""

import warnings
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import eachgrad as eg
from eachgrad.graph import derive, nodes
from eachgrad.rules import Dense, audit, carry, registry, rule
from eachgrad.rules.audit_cases import CASES, DEVICE_CASES, Operands
from tests import zoo
from tests.gradients.battery import assert_case_exact, assert_losses_exact, losses_of, slow_parts
from tests.gradients.device_nodes import like_cuda, like_mps
from tests.zoo.cases import floats

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_tables(monkeypatch):
    rules = defaultdict(list, {key: [*found] for key, found in registry._RULES.items()})
    monkeypatch.setattr(registry, "_RULES", rules)
    monkeypatch.setattr(derive, "_DERIVATIONS", dict(derive._DERIVATIONS))
    monkeypatch.setattr(derive, "_ROUTES", dict(derive._ROUTES))
    monkeypatch.setattr(audit, "_audited", set())
    monkeypatch.setattr(audit, "_without_carry", set())


@pytest.fixture
def newer_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("99.0.0"))


@pytest.fixture
def checked(monkeypatch):
    """The operations that have been checked."""
    seen, check = [], audit.disagreements
    monkeypatch.setattr(audit, "disagreements", lambda *args: seen.append(args[0]) or check(*args))
    return seen


@pytest.mark.parametrize("operation", CASES)
def test_this_release_agrees(operation):
    if operation == "Aminmax" and not hasattr(torch._C._functions, "AminmaxBackward0"):
        pytest.skip("torch 2.10 cannot differentiate it")
    assert audit.disagreements(operation, Operands(CPU, torch.float64)) == []


@pytest.mark.parametrize("operation", DEVICE_CASES)
def test_this_release_agrees_on_stand_ins_for_devices(operation):
    kernels = {"Linear": like_mps, "MkldnnRnnLayer": nullcontext}.get(operation, like_cuda)
    with kernels():
        assert audit.disagreements(operation, Operands(CPU, torch.float32)) == []


BUILT_IN = [
    (name, slot, place)
    for (name, slot), rules in registry._RULES.items()
    for place, found in enumerate(rules)
    if isinstance(name, str) and found.compute.__module__.startswith("eachgrad.rules")
]


@pytest.mark.parametrize(("name", "slot", "place"), BUILT_IN)
def test_a_fault_in_any_rule_is_found(name, slot, place):
    operation, rules = nodes.without_overload(name), registry._RULES[name, slot]
    right = rules[place].compute

    def wrong(site):
        form = right(site)
        if form is site._finished:
            site._finished = form.scaled(1.1)
            return site._finished
        return form.scaled(1.1)

    rules[place] = replace(rules[place], compute=wrong)
    kernels = {"Linear": like_mps, "MkldnnRnnLayer": nullcontext}.get(operation, like_cuda)
    with kernels() if operation in DEVICE_CASES else nullcontext():
        t = Operands(CPU, torch.float32 if operation in DEVICE_CASES else torch.float64)
        assert audit.disagreements(operation, t) == ["rule"]


def test_every_route_has_a_case():
    known = set(map(nodes.without_overload, dir(torch._C._functions)))
    assert (derive._ROUTES.keys() & known) - (CASES | DEVICE_CASES).keys() == set()


def wrong_bias(site):
    return Dense(2 * site.by_sample(site.grad).sum(1))


def broken_bias(site):
    return Dense(site.saved("what torch once saved"))


@pytest.mark.parametrize("fault", [wrong_bias, broken_bias])
@pytest.mark.usefixtures("newer_torch")
def test_a_wrong_rule_gives_way_to_the_generic_path(fault):
    rule("AddmmBackward0", 0)(fault)
    case = zoo.CASES["mlp"]()
    with pytest.warns(UserWarning, match=r"99\.0\.0.* Addmm operation \(rule\)") as caught:
        assert_case_exact(case)
    assert len(caught) == 1
    found = eg.explain(losses_of(case), case.model)
    assert (found.parameters["0.bias"].form, found.probed) == ("generic", ())


def test_a_tested_release_is_not_checked(monkeypatch, checked):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    rule("AddmmBackward0", 0)(wrong_bias)
    case = zoo.CASES["mlp"]()
    with pytest.raises(eg.EachgradError, match="off by"):
        eg.check(losses_of(case), case.model)
    assert checked == []


@pytest.mark.usefixtures("newer_torch")
def test_a_wrong_derivation_gives_way_to_the_probe():
    derive.derives("Transpose")(lambda step: step.layout)
    model = nn.Linear(5, 5).double()
    losses = model(floats(5, 5)).transpose(0, 1).sin().sum((0, 2))
    with pytest.warns(UserWarning, match=r"Transpose operation \(derivation\)"):
        assert slow_parts(losses, model) == ["TransposeBackward0"]
    assert_losses_exact(losses, model)


@pytest.mark.usefixtures("newer_torch")
def test_a_wrong_carry_gives_way_to_autograd(monkeypatch):
    monkeypatch.setattr(
        carry, "_factor", lambda edge, slot: 1.0 if "Neg" in edge[0].name() else None
    )
    weight = floats(5).requires_grad_()
    with pytest.warns(UserWarning, match=r"Neg operation \(carry\)"):
        assert_losses_exact((floats(5) @ -weight).sin().sum(1), {"weight": weight})


@pytest.mark.usefixtures("newer_torch")
def test_a_case_that_no_longer_runs_proves_nothing_and_batch_norm_is_still_refused(monkeypatch):
    monkeypatch.setitem(CASES, "NativeBatchNorm", lambda t: torch.removed_function(t(2)))
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    with (
        pytest.warns(UserWarning, match=r"\(rule, derivation, carry\)"),
        pytest.raises(eg.SamplesInteract),
    ):
        eg.clipped_sum(model(floats(3)).sin().sum(1), model, 1.0)
    losses = model.eval()(floats(3)).sin().sum(1)
    assert "1.weight" in slow_parts(losses, model)
    assert_losses_exact(losses, model)


@pytest.mark.parametrize("name", ["unet2d", "vit", "lstm"])
@pytest.mark.usefixtures("newer_torch")
def test_a_sound_release_is_checked_once_and_nothing_changes(name, checked):
    case = zoo.CASES[name]()
    losses = losses_of(case)
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        assert slow_parts(losses, case.model) == []
    assert torch.equal(torch.get_rng_state(), state)
    assert_case_exact(case)
    assert len(checked) == len(set(checked)) > 0


def test_no_case_draws_from_the_global_generator():
    state = torch.get_rng_state()
    with like_cuda():
        for case in (CASES | DEVICE_CASES).values():
            case(Operands(CPU, torch.float32))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda x: x),
    ],
)
@pytest.mark.usefixtures("newer_torch")
def test_the_callers_modes_do_not_reach_the_check(mode, checked):
    node = F.linear(floats(3), floats(3).requires_grad_(), floats()).grad_fn
    with warnings.catch_warnings(action="error"), mode():
        audit.audit([node])
    assert checked == ["Addmm"]

"""The public way to add a rule, and the checker."""

from collections import defaultdict

import pytest
from torch import nn

import eachgrad as eg
from eachgrad.graph import derive, nodes
from eachgrad.rules import SHARED, Dense, registry, rule, sample_dims
from tests.gradients.battery import assert_case_exact, losses_of, slow_parts
from tests.zoo import CASES
from tests.zoo.bare_parameters import ScaledSine


@pytest.fixture(autouse=True)
def registrations_end_with_the_test(monkeypatch):
    rules = defaultdict(list, {key: list(entries) for key, entries in registry._RULES.items()})
    monkeypatch.setattr(registry, "_RULES", rules)
    monkeypatch.setattr(derive, "_DERIVATIONS", dict(derive._DERIVATIONS))


@pytest.fixture
def case():
    return CASES["custom_function"]()


def sine_scale(site):
    x, scale = site.saved("tensors")
    return Dense(site.by_sample(site.grad * (x * scale).cos() * x).sum(1))


@pytest.mark.parametrize("key", [ScaledSine, "ScaledSineBackward"])
def test_two_registrations_make_a_function_fast(case, key):
    assert slow_parts(losses_of(case), case.model) == ["ScaledSineBackward", "2.scale"]
    rule(key, 1)(sine_scale)
    assert slow_parts(losses_of(case), case.model) == ["ScaledSineBackward"]
    sample_dims(key)(lambda ctx, dim: (dim, SHARED))
    assert slow_parts(losses_of(case), case.model) == []
    assert_case_exact(case)
    assert eg.check(losses_of(case), case.model) < 1e-12


def test_the_checker_finds_a_wrong_rule(case):
    rule(ScaledSine, 1)(lambda site: sine_scale(site).scaled(1.001))
    with pytest.raises(eg.EachgradError, match=r"'2\.scale' are off by 1\.0e-03.*ScaledSine"):
        eg.check(losses_of(case), case.model)


def test_the_checker_finds_a_wrong_promise():
    case = CASES["batch_norm_eval"]()
    case.model.train()
    sample_dims("NativeBatchNormBackward0")(lambda node, dim: (dim, SHARED, SHARED))
    with pytest.raises(eg.EachgradError, match=r"'0\.weight' are off"):
        eg.check(losses_of(case), case.model)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda site: site.grad, "returned a Tensor"),
        (lambda site: Dense(site.grad[:, :2]), r"shape \[2\].*shape \[6\]"),
        (lambda site: site.by_sample(site.grad.T), "does not line up"),
    ],
)
def test_a_malformed_rule(case, compute, message):
    rule(ScaledSine, 1)(compute)
    with pytest.raises(eg.EachgradError, match=message):
        eg.per_sample(losses_of(case), case.model)


def test_modules_take_no_rules():
    with pytest.raises(eg.InvalidArgument, match="not modules"):
        rule(nn.Linear, 1)


@pytest.mark.parametrize("name", ["unet2d", "vit", "tied_embedding"])
def test_nodes_that_no_longer_save_anything_fall_back(name, monkeypatch):
    def missing(*_):
        raise AttributeError

    monkeypatch.setattr(nodes, "saves", lambda *_: False)
    monkeypatch.setattr(nodes, "setting", missing)
    monkeypatch.setattr(nodes.Saved, "read", missing)
    case = CASES[name]()
    assert slow_parts(losses_of(case), case.model) != []
    assert_case_exact(case)

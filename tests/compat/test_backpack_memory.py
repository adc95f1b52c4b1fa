"""What a pass holds is freed by reference counts alone, without the cycle collector."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.compat.backpack import backpack, extend, extensions


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def assert_freed(step):
    """Each step's input is saved by its graph, and lives as long as anything refers to that."""
    model = extend(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))
    inputs, results = [], []
    for _ in range(3):
        x = torch.randn(5, 3)
        inputs.append(weakref.ref(x.untyped_storage()))
        results.append(weakref.ref(step(model, model(x), torch.arange(5) % 2)))
    assert [alive() for alive in inputs[1:2] + results[1:2]] == [None, None]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", [name for name in extensions.__all__ if name != "HBP"])
def test_the_drop_in(name, create_graph, no_collector):
    extension = getattr(extensions, name)(*[5] * name.endswith(("MC", "KFAC")))

    def step(model, outputs, labels):
        loss = extend(nn.CrossEntropyLoss())(outputs, labels)
        with backpack(extension):
            torch.autograd.grad(loss, model.parameters(), create_graph=create_graph)
        value = getattr(model[0].weight, extension.savefield)
        if callable(value):
            value(torch.ones(1, 4, 3))
        return value[0] if isinstance(value, list) else value

    assert_freed(step)


@pytest.mark.parametrize("method", ["diagonal", "sqrt", "kronecker", "linear_operator"])
def test_the_gauss_newton_matrix(method, no_collector):
    def step(model, outputs, labels):
        curvature = eg.ggn(outputs, labels, F.cross_entropy, model, mc_samples=3)
        getattr(curvature, method)()
        curvature.matvec(torch.ones(26))
        return curvature

    assert_freed(step)


@pytest.mark.parametrize("method", ["diagonal", "hutchinson", "linear_operator"])
def test_the_hessian(method, no_collector):
    def step(model, outputs, labels):
        curvature = eg.hessian(F.cross_entropy(outputs, labels, reduction="none"), model)
        getattr(curvature, method)()
        return curvature

    assert_freed(step)

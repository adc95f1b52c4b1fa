"""Curvature that would be silently wrong, as it is in BackPACK, is refused or warned of."""

import warnings

import pytest
import torch
from torch import nn

import eachgrad as eg
from eachgrad.compat.backpack import backpack, extend, extensions
from eachgrad.compat.backpack.hessianfree.hvp import hessian_vector_product
from eachgrad.compat.backpack.hessianfree.rop import R_op
from tests.curvature.test_ggn import Once


@pytest.mark.parametrize(
    ("total", "bends"),
    [
        (lambda losses: losses.mean().sqrt(), True),
        (lambda losses: ((1 - (-losses).exp()).square() * losses).mean(), True),
        (lambda losses: (losses * losses.detach()).mean(), False),
        (lambda losses: (losses.mean() + 0.1).abs() - 0.1, False),
    ],
)
def test_warns_of_a_non_linear_function_of_the_loss(total, bends):
    model, criterion = extend(nn.Linear(3, 2)), extend(nn.MSELoss(reduction="none"))
    loss = total(criterion(model(torch.randn(4, 3)), torch.randn(4, 2)))
    with warnings.catch_warnings(record=True) as caught, backpack(extensions.DiagHessian()):
        warnings.simplefilter("always")
        loss.backward()
    assert ["non-linear" in str(warning.message) for warning in caught] == [True] * bends


@pytest.mark.parametrize(
    "change",
    [
        lambda criterion, logits: setattr(criterion, "reduction", "none"),
        lambda criterion, logits: setattr(criterion, "weight", torch.rand(2)),
        lambda criterion, logits: logits.detach().mul_(2),
    ],
)
def test_refuses_a_loss_that_has_changed_since_its_call(change):
    model, criterion = extend(nn.Linear(3, 2)), extend(nn.CrossEntropyLoss(torch.rand(2)))
    loss = criterion(logits := model(torch.randn(4, 3)), torch.arange(4) % 2)
    loss /= 2
    with backpack(extensions.DiagGGNExact()):
        loss.backward(retain_graph=True)
        change(criterion, logits)
        with pytest.raises(eg.EachgradError, match="have changed"):
            loss.backward()


@pytest.mark.parametrize("extension", [extensions.GGNMP, extensions.HMP])
def test_closures_refuse_a_hook_that_changes_a_gradient(extension):
    model = extend(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)))
    outputs = model[1](hidden := model[0](torch.randn(4, 3)))
    hidden.register_hook(lambda grad: -grad)
    with pytest.raises(eg.EachgradError, match="hook changes"), backpack(extension()):
        extend(nn.MSELoss())(outputs, torch.randn(4, 2)).backward()


def test_hessianfree_refuses_a_backward_that_cannot_be_differentiated():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(eg.EachgradError, match="no second derivative"):
        R_op(Once.apply(w) + w, w, w)
    with pytest.raises(eg.EachgradError, match="no second derivative"):
        hessian_vector_product(Once.apply(w.square()).sum(), w, w)

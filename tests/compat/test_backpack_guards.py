"""Curvature that would be silently wrong, as it is in BackPACK, is refused."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import eachgrad as eg
from eachgrad.compat.backpack import backpack, extend, extensions
from eachgrad.compat.backpack.hessianfree.hvp import hessian_vector_product
from eachgrad.compat.backpack.hessianfree.rop import R_op
from tests.compat.backpack_problems import doubles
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
def test_refuses_a_non_linear_function_of_the_loss(total, bends):
    model, criterion = extend(nn.Linear(3, 2)), extend(nn.MSELoss(reduction="none"))
    loss = total(criterion(model(torch.randn(4, 3)), torch.randn(4, 2)))
    refusal = pytest.raises(eg.InvalidArgument, match="non-linear")
    with refusal if bends else contextlib.nullcontext(), backpack(extensions.DiagHessian()):
        loss.backward()
    assert hasattr(model.weight, "diag_h") != bends


def test_refuses_outputs_that_go_round_the_extended_loss():
    model, x = extend(nn.Linear(3, 3)), torch.randn(4, 3)
    loss = extend(nn.MSELoss())(outputs := model(x), x) + outputs.square().sum()
    with pytest.raises(eg.InvalidArgument, match="outside any"), backpack(extensions.KFAC()):
        loss.backward()


def critic():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).double()


def penalty(scores, x):
    (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return (slopes.norm(dim=1) - 1).square()


@pytest.mark.parametrize("extension", [extensions.BatchGrad, extensions.DiagGGNExact])
@pytest.mark.parametrize(
    "term",
    [
        lambda model, x, scores: penalty(scores, x).mean(),
        lambda model, x, scores: (x.detach() @ model[0].weight).square().mean(),
        lambda model, x, scores: (x.detach() * model[0].bias).sum(),
        lambda model, x, scores: (x.detach() - model[0].bias).square().sum(),
        lambda model, x, scores: (scores + model[2].bias).square().sum(),
        lambda model, x, scores: scores.sum() * model[0].weight.norm(),
        lambda model, x, scores: model[0].weight[torch.tensor([0, 1, 1, 2])].sum(),
    ],
)
def test_refuses_a_term_that_applies_a_parameter_outside_the_model(term, extension):
    model, x = extend(critic()), doubles(4, 3).requires_grad_()
    loss = extend(nn.MSELoss())(scores := model(x), doubles(4, 1)) + 10 * term(model, x, scores)
    with pytest.raises(eg.InvalidArgument, match="outside the extended"), backpack(extension()):
        loss.backward()
    assert all(p.grad is None and not vars(p) for p in model.parameters())
    loss.backward()


def test_a_penalty_inside_the_extended_model_is_included():
    class Penalised(nn.Sequential):
        def forward(self, x):
            scores = super().forward(x := x.detach().requires_grad_())
            return scores[:, 0] + 10 * penalty(scores, x)

    model, x = Penalised(*critic()), doubles(4, 3)
    rows = [torch.autograd.grad(model(row[None]), model.parameters()) for row in x]
    loss = extend(model)(x).sum()
    with backpack(extensions.BatchGrad()):
        loss.backward()
    expected = list(map(torch.stack, zip(*rows, strict=True)))
    torch.testing.assert_close([p.grad_batch for p in model.parameters()], expected)


@pytest.mark.parametrize(
    "term",
    [
        lambda model: 0.1 * sum(p.square().sum() for p in model.parameters()),
        lambda model: torch.cat([p.flatten() for p in model.parameters()]).norm(1) / 4,
        lambda model: (model[0].weight @ model[0].weight.T - torch.eye(3)).square().sum(),
        lambda model: (doubles(3, 3) * (model[0].weight - doubles(3, 3)).square()).sum(),
    ],
)
def test_a_term_of_the_parameters_alone_is_no_samples(term):
    model, x = extend(critic()), doubles(4, 3)
    rows = [torch.autograd.grad(model(row[None]).sin() / 4, model.parameters()) for row in x]
    with backpack(extensions.BatchGrad()):
        (model(x).sin() + term(model)).mean().backward()
    expected = list(map(torch.stack, zip(*rows, strict=True)))
    torch.testing.assert_close([p.grad_batch for p in model.parameters()], expected)


@pytest.mark.parametrize(
    ("extension", "value"),
    [
        (extensions.DiagGGNExact(), lambda weight: weight.diag_ggn_exact),
        (extensions.KFLR(), lambda weight: weight.kflr[0]),
        (extensions.HMP(), lambda weight: weight.hmp(torch.ones_like(weight)[None])),
    ],
)
def test_curvature_is_not_silently_a_constant_of_a_later_loss(extension, value):
    model, x, values = extend(critic()), doubles(4, 3), []
    for create_graph in (False, True):
        loss = extend(nn.MSELoss())(model(x), x[:, :1])
        with backpack(extension):
            torch.autograd.grad(loss, model.parameters(), create_graph=create_graph)
        values.append(value(model[0].weight))
    torch.testing.assert_close(*values)
    with pytest.raises(eg.EachgradError, match="cannot be differentiated"):
        (loss + values[1].sum()).backward()


def test_retained_gradients_hold_the_backward_pass_alone():
    model, x, found = critic(), doubles(4, 3), []
    for layers in (model, extend(copy.deepcopy(model))):
        (hidden := layers[0](x)).retain_grad()
        (scores := layers[2](hidden.tanh())).retain_grad()
        with backpack(extensions.BatchGrad(), extensions.DiagGGNMC(3)):
            extend(nn.MSELoss())(scores, x[:, :1]).backward()
        found.append([hidden.grad, scores.grad])
    torch.testing.assert_close(*found)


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

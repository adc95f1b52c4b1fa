"""The Gauss-Newton matrix against explicit Jacobians."""

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import cg, eigsh
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.curvature import jacobian, memory
from eachgrad.forms import base
from tests.curvature.oracle import ExplicitGGN, assert_ggn_exact, few_logits, problem
from tests.gradients.battery import assert_close, first_samples, in_dtype, joined
from tests.zoo import CASES, MIXING, trainable


@pytest.fixture
def passes(monkeypatch):
    """How many columns each pass took."""
    made, alone, together = [], jacobian.Pass, jacobian.stacks_of
    monkeypatch.setattr(jacobian, "Pass", lambda *a, **k: made.append(1) or alone(*a, **k))
    monkeypatch.setattr(jacobian, "stacks_of", lambda p, c: made.append(len(c)) or together(p, c))
    return made


def check(outputs, targets, criterion, model, tolerance=1e-9):
    truth = ExplicitGGN(outputs, targets, criterion, trainable(model))
    assert_ggn_exact(eg.ggn(outputs, targets, criterion, model), truth, tolerance)


@pytest.mark.parametrize("name", [*CASES, *MIXING])
def test_every_model(name):
    case = (CASES | MIXING)[name]()
    check(*few_logits(case), case.model)


@pytest.mark.parametrize("name", ["unet2d", "tied_embedding", "every_size_equals_batch"])
def test_every_pixel_and_token(name):
    check(*problem(CASES[name]()))


@pytest.mark.parametrize("name", ["mlp", "conv1d_grouped", "vit"])
def test_one_sample(name):
    check(*problem(first_samples(CASES[name](), 1)))


@pytest.mark.parametrize("name", ["weight_standardised", "custom_function", "unet2d"])
def test_chunk_size_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 50)
    case = CASES[name]()
    check(*few_logits(case), case.model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["unet2d", "lstm", "vit", "embedding_bag"])
def test_float32(name):
    case = CASES[name]()
    truth = ExplicitGGN(*few_logits(case), trainable(case.model))
    single = in_dtype(case, torch.float32)
    assert_ggn_exact(eg.ggn(*few_logits(single), single.model), truth, 1e-4)


def test_autocast_adds_up_in_float32():
    case = CASES["mlp"]()
    single = in_dtype(case, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        curvature = eg.ggn(*problem(single))
        assert {d.dtype for d in curvature.diagonal().values()} == {torch.float32}
    assert_ggn_exact(curvature, ExplicitGGN(*problem(case)[:3], trainable(case.model)), 0.05)


def test_eachgrads_own_layers():
    layers = [nn.Conv2d(2, 4, 3), eg.nn.GroupNorm(2, 4, activation="silu"), nn.Conv2d(4, 3, 3)]
    model, x = nn.Sequential(*layers).double(), torch.randn(3, 2, 5, 6).double()
    check(model(x), torch.randint(3, (3, 1, 2)), nn.CrossEntropyLoss(), model)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 3 * grad


class HalfHidden(Once):
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad + grad.detach()


@pytest.mark.parametrize("function", [Once, HalfHidden])
def test_a_backward_that_autograd_cannot_differentiate(function):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double()
    hidden = model[0](torch.randn(4, 3).double())
    check(
        model[1](hidden + function.apply(hidden).tanh()),
        torch.randn(4, 2).double(),
        F.mse_loss,
        model,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(3, 3).bool().triu()},
        {"enable_gqa": True},
    ],
    ids=str,
)
def test_products_through_fused_attention_take_no_pass_per_output(options, passes):
    model = nn.Linear(4, 24).double()
    q, k, v = model(torch.randn(2, 3, 4).double()).view(2, 3, 3, 2, 4).permute(2, 0, 3, 1, 4)
    k, v = (k[:, :1], v[:, :1]) if "enable_gqa" in options else (k, v)
    outputs = F.scaled_dot_product_attention(q, k, v, **options)
    assert "Flash" in outputs.grad_fn.name()
    arguments, direction = (
        (outputs, torch.zeros_like(outputs), F.mse_loss),
        torch.randn(120).double(),
    )
    truth = ExplicitGGN(*arguments, trainable(model))
    assert_close(eg.ggn(*arguments, model).matvec(direction), truth.times(direction), 1e-9)
    assert passes == []


def test_the_diagonal_skips_the_last_class_and_ignored_tokens(passes):
    model, labels = nn.Conv1d(2, 4, 1), torch.tensor([[0, 1, -100], [2, -100, -100]])
    eg.ggn(model(torch.randn(2, 2, 3)), labels, F.cross_entropy, model).diagonal()
    assert sum(passes) == 3 * 2


@pytest.mark.parametrize("name", ["mlp", "conv1d_grouped", "tied_embedding"])
def test_monte_carlo_converges(name):
    arguments = problem(CASES[name]())
    exact = joined(eg.ggn(*arguments).diagonal())
    few, many = (
        (joined(eg.ggn(*arguments, mc_samples=count).diagonal()) - exact).norm() / exact.norm()
        for count in (2, 400)
    )
    assert many < min(0.07, few / 3)


def test_monte_carlo_samples_share_a_pass(passes):
    model, labels = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 40)), torch.arange(6)
    for count in (32, 1000):
        eg.ggn(
            model(torch.randn(6, 5)), labels, F.cross_entropy, model, mc_samples=count
        ).kronecker()
    assert passes == [32, 39]


@pytest.mark.filterwarnings("error", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_columns_together_give_what_they_give_alone(name, monkeypatch):
    case = CASES[name]()
    arguments, found = (*few_logits(case), case.model), []
    for _ in ("together", "alone"):
        curvature = eg.ggn(*arguments, mc_samples=3, generator=torch.Generator().manual_seed(0))
        found.append([block.factors for block in curvature.kronecker(full_up_to=20).values()])
        monkeypatch.setattr(jacobian, "columns_per_pass", lambda plan: 1)
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_squares_of_several_columns_neither_overflow_nor_underflow(size):
    model, x = nn.Linear(3, 4, bias=False), size * torch.randn(5, 3)
    found = eg.ggn(model(x) / size, torch.zeros(5, 4), F.mse_loss, model).diagonal()["weight"]
    assert_close(found, ((x.double() / size).square().sum(0) / 10).expand(4, 3), 1e-5)


def test_no_hook_sees_several_columns_and_one_that_changes_them_is_refused():
    model, seen = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)), []
    hidden = model[0](torch.randn(2, 3))
    hidden.register_hook(lambda grad: seen.append(grad.tolist()))
    curvature = eg.ggn(model[1](hidden), torch.zeros(2, 5), F.mse_loss, model)
    curvature.diagonal()
    assert torch.tensor(seen).shape[1:] == (2, 4)
    hidden.register_hook(torch.neg)
    with pytest.raises(eg.EachgradError, match="hook changes"):
        curvature.diagonal()


@pytest.mark.parametrize("count", [2, 11, 300])
@pytest.mark.parametrize("name", ["mlp", "embedding_bag"])
def test_every_method_describes_one_random_matrix(name, count):
    arguments = problem(CASES[name]())
    state = torch.get_rng_state()
    first, second, other = (
        eg.ggn(*arguments, mc_samples=count, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    )
    root = joined(first.sqrt(), 2)
    assert torch.equal(torch.get_rng_state(), state)
    assert root.shape[:2] == (count, 5)
    assert not torch.equal(joined(other.sqrt(), 2), root)
    rows, v = root.flatten(0, 1), torch.randn(root.shape[2]).double()
    assert_close(joined(second.diagonal()), rows.square().sum(0), 1e-12)
    assert_close(joined(second.diagonal(per_sample=True), 1), root.square().sum(0), 1e-12)
    assert_close(first.matvec(v), rows.T @ (rows @ v), 1e-12)
    bias = first.sqrt()[key := list(arguments[3].state_dict())[-1]].flatten(0, 1).flatten(1)
    assert_close(second.kronecker()[key].dense(), bias.T @ bias, 1e-12)


def test_scipy_solves_and_finds_eigenvalues():
    *arguments, model = problem(CASES["mlp"]())
    matrix = ExplicitGGN(*arguments, trainable(model)).block().numpy()
    operator = eg.ggn(*arguments, model).linear_operator()
    np.testing.assert_allclose(operator @ np.eye(len(matrix))[:, :3], matrix[:, :3], atol=1e-12)
    np.testing.assert_allclose(operator.T @ (1j * matrix[0]), 1j * matrix @ matrix[0], atol=1e-12)
    largest = eigsh(operator, k=2, v0=matrix[0], return_eigenvectors=False)
    np.testing.assert_allclose(sorted(largest), np.linalg.eigvalsh(matrix)[-2:])
    np.testing.assert_allclose(matrix @ cg(operator, matrix[0], rtol=1e-9)[0], matrix[0], atol=1e-7)


def test_leaves_the_model_and_the_graph_as_they_were(capsys):
    outputs, targets, criterion, model = problem(CASES["mlp"]())
    curvature = eg.ggn(outputs, targets, criterion, model, progress=True)
    v = curvature.diagonal()
    assert "4/4" in capsys.readouterr().err
    with torch.no_grad():
        assert_close(joined(curvature.matvec(v)), curvature.matvec(joined(v)), 0)
    assert all(parameter.grad is None for parameter in model.parameters())
    criterion(outputs, targets).sum().backward()
    with pytest.raises(eg.EachgradError, match="retain_graph=True"):
        curvature.diagonal()


def test_refuses_weights_that_have_moved():
    *arguments, model = problem(CASES["mlp"]())
    curvature = eg.ggn(*arguments, model)
    nn.init.normal_(model[2].weight)
    with pytest.raises(eg.EachgradError, match="changed in place"):
        curvature.diagonal()


@pytest.mark.parametrize("place", ["weight", "activation"])
def test_products_refuse_a_hook_that_clips_and_allow_one_that_looks(place):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).double()
    outputs = model[1](hidden := model[0](torch.randn(4, 3).double()).tanh())
    v, hooked = torch.randn(20).double(), model[0].weight if place == "weight" else hidden
    products = [
        lambda: eg.ggn(outputs, outputs.detach(), F.mse_loss, model).matvec(v),
        lambda: eg.hessian(outputs.sin().sum(1), model).matvec(v),
    ]
    for product in products:
        expected = product()
        with hooked.register_hook(lambda grad: None):
            assert torch.equal(product(), expected)
        clipping = hooked.register_hook(lambda grad: grad.clamp(-100, 100))
        with clipping, pytest.raises(eg.EachgradError, match="hook changes"):
            product()


def test_a_hook_that_clips_only_a_later_column_is_refused():
    model = nn.Linear(3, 2).double()
    hidden = model(torch.randn(4, 3).double())
    hidden.register_hook(lambda grad: grad.clamp(-10, 10))
    outputs = hidden * torch.tensor([1.0, 1000.0])
    with pytest.raises(eg.EachgradError, match="hook changes"):
        eg.ggn(outputs, outputs.detach(), F.mse_loss, model).diagonal()


@pytest.mark.parametrize("factor", [1, 3])
def test_a_criterion_is_taken_with_its_forward_hooks(factor):
    model, criterion = nn.Linear(3, 1).double(), nn.MSELoss(reduction="sum")
    x = torch.randn(4, 3).double()
    criterion.register_forward_hook(lambda module, inputs, loss: factor * loss)
    diagonal = eg.ggn(model(x), x[:, :1], criterion, model).diagonal()
    torch.testing.assert_close(diagonal["weight"][0], 2 * factor * x.square().sum(0))


def test_a_root_too_large_for_any_machine_is_refused_before_the_first_pass(passes):
    model = nn.Linear(1, 2**20)
    outputs = model(torch.randn(2, 1))
    with pytest.raises(eg.EachgradError, match=r"1,048,576 columns.* GB.*mc_samples"):
        eg.ggn(outputs, outputs.detach(), F.mse_loss, model).sqrt()
    assert passes == []


@pytest.mark.parametrize("ask", [lambda g: g.diagonal(per_sample=True), lambda g: g.kronecker()])
def test_other_results_check_their_room(ask, monkeypatch):
    curvature = eg.ggn(*problem(CASES["mlp"]()))
    monkeypatch.setattr(memory, "capacity", lambda device: 500)
    with pytest.raises(eg.EachgradError, match="would take"):
        ask(curvature)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": (torch.zeros(5, 4),)}, "is a tuple"),
        ({"outputs": torch.zeros(())}, "not the loss"),
        ({"outputs": torch.zeros(0, 4)}, "at least one sample"),
        ({"outputs": torch.zeros(5, 4)}, "no autograd graph"),
        ({"criterion": "ce"}, "is a str"),
        ({"criterion": nn.MSELoss}, "Pass an instance"),
        ({"model": []}, "is a list"),
        ({"mc_samples": 0}, "1 or more"),
        ({"mc_samples": 1.5}, "an integer"),
        ({"mc_samples": 1, "generator": 3}, "manual_seed"),
    ],
)
def test_bad_arguments(change, message):
    names = ["outputs", "targets", "criterion", "model"]
    with pytest.raises(eg.InvalidArgument, match=message):
        eg.ggn(**dict(zip(names, problem(CASES["mlp"]()), strict=True)) | change)


@pytest.mark.parametrize(
    ("v", "message"), [(torch.zeros(3), r"shape \[52\]"), ({}, "no entry"), ([1], "is a list")]
)
def test_bad_vectors(v, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        eg.ggn(*problem(CASES["mlp"]())).matvec(v)

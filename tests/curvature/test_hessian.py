"""The Hessian against explicit ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.curvature import cuts, second_order
from tests.curvature.oracle import hessian, jacobian, unfused
from tests.curvature.test_ggn import Once
from tests.gradients.battery import assert_close, first_samples, in_dtype, joined, losses_of
from tests.zoo import CASES, MIXING, trainable


def assert_exact(losses, parameters, per_sample=True):
    curvature, matrix = eg.hessian(losses, parameters), hessian(losses.sum(), parameters)
    v = torch.randn(len(matrix)).double()
    found, expected = (
        [joined(curvature.diagonal()), curvature.matvec(v)],
        [matrix.diag(), matrix @ v],
    )
    if per_sample:
        found.append(joined(curvature.diagonal(per_sample=True), 1))
        expected.append(torch.stack([hessian(loss, parameters).diag() for loss in losses]))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10 * (1 + matrix.abs().max()))


def gradient_difference(case, parameters, v, step=1e-6):
    """H v without autograd's second derivatives."""
    grads = []
    for move in (step, -2 * step):
        for name, parameter in parameters.items():
            parameter.data += move * v[name]
        grads.append(jacobian(losses_of(case).sum(), parameters))
    return (grads[0] - grads[1]) / (2 * step)


def zoo(name, count):
    case = first_samples((CASES | MIXING)[name](), count)
    with unfused():
        return losses_of(case), trainable(case.model)


@pytest.mark.parametrize("name", [name for name in CASES | MIXING if name != "embedding_bag"])
def test_every_model(name):
    case = first_samples((CASES | MIXING)[name](), 3)
    # The UNets' few large weights would take longer than all the other models together.
    chosen = {
        n: p
        for n, p in trainable(case.model).items()
        if p.numel() <= (60 if "unet" in name else 200)
    }
    with unfused():
        losses = losses_of(case)
        curvature = eg.hessian(losses, chosen)
        # A padding row changes the loss, but by definition has no gradient.
        grads = torch.autograd.grad(
            losses.sum(), [*chosen.values()], None, True, materialize_grads=True
        )
        v = {n: torch.randn_like(g) * (g != 0) for n, g in zip(chosen, grads, strict=True)}
        product, diagonal = joined(curvature.matvec(v)), joined(curvature.diagonal())
        with pytest.MonkeyPatch.context() as patch:
            # Autograd's second derivative of the fused weight norm is wrong, so spell it out.
            patch.setattr(
                torch, "_weight_norm", lambda v, g, dim: v * g / torch.norm_except_dim(v, 2, dim)
            )
            assert_close(diagonal, hessian(losses_of(case).sum(), chosen).diag(), 1e-9)
        assert_close(product, gradient_difference(case, chosen, v), 1e-6)


@pytest.mark.parametrize(
    "name",
    ["mlp", "layer_called_twice", "tied_embedding", "time_folded_into_batch", "batch_norm_train"],
)
@pytest.mark.parametrize("count", [1, 2])
def test_each_samples_diagonal(name, count):
    assert_exact(*zoo(name, count))


@pytest.mark.parametrize(
    "name",
    """
    conv1d_grouped layer_and_rms_norm broadcast_position_ids gru layer_called_twice
    mixture_of_experts checkpointing custom_function every_size_equals_batch minibatch_stddev
    contrastive_loss
    """.split(),  # noqa: SIM905
)
def test_cuts_are_exact_even_where_they_do_not_pay(name, monkeypatch):
    monkeypatch.setattr(second_order, "_PASSES_PER_VALUE_OF_A_CUT", 0)
    assert_exact(*zoo(name, 2), per_sample=False)


STEPS = [
    lambda x, a, b: a(x),
    lambda x, a, b: b(x),
    lambda x, a, b: x + a(x),
    lambda x, a, b: x * b(x),
    lambda x, a, b: x.relu(),
    lambda x, a, b: x.tanh(),
    lambda x, a, b: x / (2 + a.bias.abs()),
    lambda x, a, b: F.layer_norm(x, [3], b.bias, a.bias),
    lambda x, a, b: torch.cat(x.split([1, 2], 1)[::-1], 1),
    lambda x, a, b: torch.addcmul(x, x, b.bias),
    lambda x, a, b: (b.weight @ x.T).T,
]


@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_random_graphs(steps):
    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).double()
    x = layers[0](torch.randn(2, 3).double())
    for step in steps:
        x = step(x, layers[1], layers[2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(second_order, "_PASSES_PER_VALUE_OF_A_CUT", 0)
        assert_exact(x.sum(1).sin(), trainable(layers))


def test_straight_operations_have_their_names_from_torch():
    known = {name.split("Backward")[0] for name in dir(torch._C._functions)}
    assert (cuts._STRAIGHT | cuts._CURVED_BETWEEN.keys()) - known == set()


@pytest.mark.parametrize(("activation", "widths"), [(nn.ReLU, [3]), (nn.Tanh, [3, 8, 16])])
def test_a_piecewise_linear_model_is_cut_at_its_outputs(activation, widths):
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 8), activation(), nn.Linear(8, 3)]
    model = nn.Sequential(nn.Conv2d(2, 4, 3), activation(), *head).double()
    losses = F.cross_entropy(
        model(torch.randn(2, 2, 4, 4).double()), torch.arange(2), reduction="none"
    )
    found, others = eg.hessian(losses, model)._routes(1)
    assert (sorted(cut.width for cut in found), others) == (widths, [])
    assert_exact(losses, trainable(model))


def test_the_magnitude_of_a_complex_number_is_curved():
    model = nn.Linear(20, 2).double()
    assert_exact((model(torch.randn(3, 20).double()) + 1j).abs().sum(1).square(), trainable(model))


def test_samples_that_meet_only_in_second_derivatives():
    model = nn.Linear(20, 1).double()
    outputs = model(torch.randn(3, 20).double())[:, 0]
    residuals = outputs - outputs.detach()
    assert_exact((residuals + residuals.roll(1)).square(), trainable(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_eachgrads_group_norm_has_the_stock_ones_hessian(dtype):
    conv, x = nn.Conv2d(1, 4, 1).to(dtype), torch.randn(2, 1, 3, 3, dtype=dtype)
    fused = eg.nn.GroupNorm(2, 4, activation="silu").to(dtype)
    parameters = {"conv": conv.weight, "scale": fused.weight}
    stock = F.silu(F.group_norm(conv(x), 2, fused.weight, fused.bias))
    found = eg.hessian(fused(conv(x)).sin().sum((1, 2, 3)), parameters).diagonal()
    assert_close(joined(found), hessian(stock.sin().sum(), parameters).diag().double(), 1e-4)


def test_float32():
    case = CASES["mlp"]()
    single = in_dtype(case, torch.float32)
    expected = hessian(losses_of(case).sum(), trainable(case.model)).diag()
    assert_close(joined(eg.hessian(losses_of(single), single.model).diagonal()), expected, 1e-5)


def test_hutchinson_has_the_stated_mean_and_variance(capsys):
    losses, parameters = zoo("mlp", 5)
    matrix, curvature = (
        hessian(losses.sum(), parameters),
        eg.hessian(losses, parameters, progress=True),
    )
    first, second = (
        joined(curvature.hutchinson(400, generator=torch.Generator().manual_seed(0))) for _ in "12"
    )
    deviations = ((matrix.square().sum(1) - matrix.diag().square()) / 400).sqrt()
    assert 0.5 < ((first - matrix.diag()) / deviations).square().mean() < 1.6
    assert torch.equal(first, second)
    assert "400/400" in capsys.readouterr().err
    assert_close(
        torch.from_numpy(curvature.linear_operator() @ matrix[0].numpy()), matrix @ matrix[0], 1e-12
    )


def test_a_linear_loss_has_no_curvature():
    model = nn.Linear(3, 1)
    curvature = eg.hessian(model(torch.randn(4, 3))[:, 0], model)
    assert not joined(curvature.diagonal()).any()
    assert not curvature.matvec(torch.ones(4)).any()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("encoder_batch_first", r"sdpa_kernel\(SDPBackend.MATH\)"), ("embedding_bag", "nn.Embedding")],
)
def test_refuses_what_has_no_second_derivative(name, remedy):
    case = CASES[name]()
    with pytest.raises(eg.EachgradError, match=remedy):
        eg.hessian(losses_of(case), case.model)


def test_needs_no_second_derivative_below_its_parameters():
    case = CASES["embedding_bag"]()
    assert_exact(losses_of(case), trainable(case.model.head))


def margin(x):
    return nn.functional.multi_margin_loss(x, torch.zeros(4).long(), p=2, reduction="none")[:, None]


@pytest.mark.parametrize("function", [Once.apply, margin])
def test_refuses_a_backward_that_cannot_be_differentiated(function):
    model = nn.Linear(3, 2)
    outputs = model(torch.randn(4, 3))
    losses = (function(outputs) + outputs).square().sum(1)
    assert jacobian(losses, trainable(model)).any()
    with pytest.raises(eg.EachgradError, match="no second derivative"):
        eg.hessian(losses, model).matvec(torch.ones(8))


def test_bad_arguments():
    losses, parameters = zoo("mlp", 2)
    with pytest.raises(eg.InvalidArgument, match='reduction="none"'):
        eg.hessian(losses.sum(), parameters)
    with pytest.raises(eg.InvalidArgument, match="empty"):
        eg.hessian(losses[:0], parameters)
    with pytest.raises(eg.InvalidArgument, match="probes must be an integer, 1 or more"):
        eg.hessian(losses, parameters).hutchinson(0)

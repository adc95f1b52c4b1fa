"""On every route, with narrow factors, a record adds at most the bound, and a NaN adds nothing."""

import pytest
import torch
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.kernels import routes

BOUND = 1e-3


def linear(weight, x):
    return x.mT @ weight[..., 0].T


def convolution(weight, x):
    return F.conv1d(x, weight, stride=2).mT


LAYERS = {"linear": (linear, (24, 20, 1), 1), "convolution": (convolution, (24, 20, 2), 2)}


@pytest.fixture(params=routes.Route, ids=lambda route: route.name)
def route(request, monkeypatch):
    monkeypatch.setattr(routes, "cheapest", lambda *_: request.param)
    return request.param


def cancelling(layer, samples, dtype, device):
    """Inputs with a large mean, and output gradients that nearly add up to zero."""
    function, shape, stride = LAYERS[layer]
    x = (30 + torch.randn(samples, 20, 6 * stride)).to(device, dtype)
    g = torch.randn(samples, 6, 24, device=device)
    weight = torch.zeros(shape, device=device, requires_grad=True)

    def losses(x):
        return (
            function(weight.to(dtype), x).float() * (g - g.mean(1, keepdim=True))[: len(x)]
        ).sum((1, 2))

    return losses, x, {"weight": weight}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tuned", [True, False])
def test_a_record_whose_terms_cancel_meets_the_bound(layer, dtype, tuned, route, device):
    losses, x, parameters = cancelling(layer, 1, dtype, device)
    with eg.tuned_kernels(tuned):
        (total,) = eg.clipped_sum(losses(x), parameters, BOUND).grads.values()
    least = 0.99 if route is routes.Route.GRAM and not tuned else 0.999  # It is rounded up.
    assert least < total.double().norm() / BOUND < 1.0001


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("tuned", [True, False])
def test_a_record_without_a_norm_adds_nothing(layer, poison, tuned, route, device):
    losses, x, parameters = cancelling(layer, 3, torch.bfloat16, device)
    x[2, 3, 1] = poison
    with eg.tuned_kernels(tuned):
        with_it, without = (eg.clipped_sum(losses(rows), parameters, BOUND) for rows in (x, x[:2]))
    assert not with_it.norms[2].isfinite()
    torch.testing.assert_close(with_it.grads, without.grads, atol=1e-4 * BOUND, rtol=0)


def on_tensor_cores(first, second):
    """A model of them: 16 products at a time, each cut off 25 bits below the largest addend."""
    total = first.new_zeros(*first.shape[:2], second.shape[2], dtype=torch.float64)
    for a, b in zip(first.double().split(16, 2), second.double().split(16, 1), strict=True):
        terms = torch.cat([a[..., None] * b[:, None], total[:, :, None]], 2)
        unit = 2.0 ** (terms.abs().amax(2, keepdim=True).frexp().exponent.double() - 26)
        total = ((terms / unit).trunc() * unit).sum(2)
        unit = 2.0 ** (total.frexp().exponent.double() - 24)
        total = (total / unit).trunc() * unit
    return total.float()


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(
    ("width", "outlier", "cancelled"),
    [(768, 2**13, 1), (2048, 2**13, 1), (768, 2**11, 1), (2048, 2**13, 0.8), (2048, 2**13, 0)],
)
def test_an_outlier_channel_hides_no_other_from_the_gram_matrices(
    width, outlier, cancelled, tuned, device, monkeypatch
):
    monkeypatch.setattr(routes, "cheapest", lambda *_: routes.Route.GRAM)
    for module in ("stock", "cuda") if device == "cpu" else ():
        monkeypatch.setattr(f"eachgrad.kernels.{module}.gram.wide_product", on_tensor_cores)
    x, g = torch.randn(1, 2, width).sign(), torch.randn(1, 1, 16)
    x[..., 0], g = outlier, torch.cat([g, -cancelled * g], 1)
    weight = torch.zeros(width, 16, device=device, requires_grad=True)
    losses = ((x.to(device).bfloat16() @ weight.bfloat16()).float() * g.to(device)).sum((1, 2))
    with eg.tuned_kernels(tuned):
        (total,) = eg.clipped_sum(losses, {"weight": weight}, BOUND).grads.values()
    assert (0.999 if tuned else 0.1) < total.double().norm() / BOUND < 1.00001


@pytest.mark.parametrize("gap", [0, 1e-2, 1])
def test_a_tied_table_whose_two_uses_cancel_stays_within_the_bound(gap, route, device):
    table = torch.zeros(40, 32, device=device, requires_grad=True)
    tokens, x = (
        torch.arange(4, device=device)[None],
        torch.randn(1, 4, 32, device=device).bfloat16(),
    )
    head = (F.linear(x, table.bfloat16()).float() * F.one_hot(tokens, 40)).sum((1, 2))
    losses = head - (F.embedding(tokens, table) * x * (1 + gap * torch.randn_like(table[0]))).sum(
        (1, 2)
    )
    (total,) = eg.clipped_sum(losses, {"table": table}, BOUND).grads.values()
    assert (0.9999 if gap == 1 else 0) <= total.double().norm() / BOUND < 1.0001


@pytest.mark.parametrize("positions", [1, 4])
@pytest.mark.parametrize("sizes", [(7e17, 2e-23), (2e-23, 7e17), (1e25, 1e-25), (1e15, 1e15)])
def test_squares_out_of_range_let_no_record_pass(sizes, positions, route, device):
    weight = torch.zeros(32, 32, device=device, requires_grad=True)
    x, g = (torch.full((1, positions, 32), size, device=device).bfloat16() for size in sizes)
    losses = ((x @ weight.bfloat16()) * g).float().sum((1, 2))
    (total,) = eg.clipped_sum(losses, {"weight": weight}, 1e-7).grads.values()
    assert total.double().norm() / 1e-7 < 1.0001


def test_a_users_rule_still_gets_wide_tensors_and_may_mix_them_with_narrow_ones(route, device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.saved_tensors[0].flatten(0, 1).T @ grad.flatten(0, 1)

    @eg.rules.rule(Product, 1)
    def outer(site):
        assert site.grad.dtype == site.saved("tensors")[0].dtype == torch.float32
        factors = site.narrow("tensors")[0], site.grad
        return eg.rules.Outer(*(site.by_sample(factor).flatten(1, 2) for factor in factors))

    x, g = torch.randn(2, 3, 5, 8, device=device).bfloat16()
    weight = torch.zeros(8, 8, device=device, requires_grad=True)
    grads = eg.per_sample((Product.apply(x, weight.bfloat16()) * g).sum((1, 2)), {"weight": weight})
    expected = x.double().mT @ g.double()
    torch.testing.assert_close(grads.norms().double(), expected.norm(dim=(1, 2)), rtol=1e-5, atol=0)
    torch.testing.assert_close(grads.sum()["weight"].double(), expected.sum(0), rtol=0, atol=1e-4)

"""Custom Functions in second derivatives: exact, against stock operations, or refused."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.compat.backpack import backpack, extend, extensions
from eachgrad.compat.backpack.hessianfree.ggnvp import ggn_vector_product
from eachgrad.compat.backpack.hessianfree.hvp import hessian_vector_product
from tests.curvature.oracle import ExplicitGGN, assert_ggn_exact, hessian
from tests.gradients.battery import assert_close, joined
from tests.zoo import trainable

STASH = types.SimpleNamespace()
SCALES = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)


def sine(forward=None, backward=None, **more):
    """A Function for ``sin(x) * data``, whose parts each case spells in its own way."""

    def saves_its_inputs(ctx, x, data):
        ctx.save_for_backward(x, data)
        return x.sin() * data

    def uses_its_inputs(ctx, grad):
        x, data = ctx.saved_tensors
        return grad * x.cos() * data

    parts = {"forward": forward or saves_its_inputs} | more
    parts["backward"] = lambda ctx, grad: ((backward or uses_its_inputs)(ctx, grad), None)
    return type("Sine", (Function,), {name: staticmethod(part) for name, part in parts.items()})


def on_ctx(ctx, x, data):
    ctx.slope = x.cos() * data
    return x.sin() * data


def saved_in_place_of_the_data(ctx, x, data):
    data = data * x.cos()
    ctx.save_for_backward(data)
    return x.tan() * data


def into_a_buffer(ctx, x, data):
    slope = torch.zeros_like(data)
    torch.mul(x.cos(), data, out=slope)
    ctx.save_for_backward(slope)
    return x.sin() * data


def in_place(ctx, x, data):
    slope = torch.zeros_like(data)
    ctx.save_for_backward(slope)
    slope.view(-1).copy_(x.flatten()).cos_().mul_(data.flatten())
    return x.sin() * data


def a_view(ctx, x, data):
    ctx.save_for_backward(x.view_as(x), data)
    return x.sin() * data


def as_an_array(ctx, x, data):
    ctx.slope = np.cos(x.detach().numpy()) * data.numpy()
    return x.sin() * data


def as_numbers(ctx, x, data):
    ctx.slope = (x.cos() * data).tolist()
    return x.sin() * data


def in_a_global(ctx, x, data):
    STASH.slope = x.cos() * data
    return x.sin() * data


def by_a_helper(ctx, x, data):
    ctx.slope = data
    return on_ctx(ctx, x, data)


def plain_forward(x, data):
    return x.sin() * data


def keeps_a_slope(context, inputs, output):
    context.save_for_backward(inputs[0].cos() * inputs[1])


def without_recording(ctx, grad):
    x, data = ctx.saved_tensors
    with torch.no_grad():
        slope = x.cos()
    return grad * slope * data


def by_a_graph_of_its_own(ctx, grad):
    x, data = ctx.saved_tensors
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin() * data, x, grad, create_graph=True)[0]


def through(change, cosine=torch.cos):
    def backward(ctx, grad):
        x, data = ctx.saved_tensors
        return grad * cosine(change(x)) * data

    return backward


def from_ctx(ctx, grad):
    return grad * torch.as_tensor(ctx.slope, dtype=grad.dtype)


def from_saved(ctx, grad):
    return grad * ctx.saved_tensors[0]


unread = {}
exec("def forward(ctx, x, data):\n ctx.slope = x.cos() * data\n return x.sin() * data", unread)

HIDING = {
    "on ctx": sine(on_ctx, from_ctx),
    "saved in place of the data": sine(saved_in_place_of_the_data, from_saved),
    "into a buffer": sine(into_a_buffer, from_saved),
    "in place": sine(in_place, from_saved),
    "a view": sine(a_view),
    "an array": sine(as_an_array, from_ctx),
    "numbers": sine(as_numbers, from_ctx),
    "a global": sine(in_a_global, lambda ctx, grad: grad * STASH.slope),
    "a helper": sine(by_a_helper, from_ctx),
    "setup_context": sine(plain_forward, from_saved, setup_context=keeps_a_slope),
    "no source": sine(unread["forward"], from_ctx),
    "detach": sine(backward=through(lambda x: x.detach())),
    "data": sine(backward=through(lambda x: x.data)),
    "numpy": sine(backward=through(lambda x: torch.from_numpy(x.detach().numpy()))),
    "no_grad": sine(backward=without_recording),
    "a graph of its own": sine(backward=by_a_graph_of_its_own),
}


def inputs_on_ctx(ctx, x, data):
    ctx.x, ctx.data = x, data
    return x.sin() * data


def with_constants(ctx, x, data):
    ctx.width = 1 / x.shape[1]
    factor = data.contiguous() / ctx.width
    ctx.save_for_backward(x, factor, (x > 0).to(x.dtype), x <= 0, x.cos())
    return x.sin() * data


def uses_constants(ctx, grad):
    x, factor, positive, others, _ = ctx.saved_tensors
    return grad * x.cos() * factor * ctx.width * (positive + others) * SCALES / SCALES


def packed(ctx, *both):
    ctx.save_for_backward(*both)
    return both[0].sin() * both[1]


def keeps_its_inputs(context, inputs, output):
    x, data = inputs
    context.save_for_backward(x, data)


class Cosine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = -x.sin()
        return torch.from_numpy(np.cos(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


SHOWING = {
    "saved inputs": sine(),
    "inputs on ctx": sine(inputs_on_ctx, lambda ctx, grad: grad * ctx.x.cos() * ctx.data),
    "constants and masks": sine(with_constants, uses_constants),
    "packed arguments": sine(packed),
    "setup_context": sine(plain_forward, setup_context=keeps_its_inputs),
    "a shift that cancels": sine(backward=through(lambda x: x - (m := x.detach().max()) + m)),
    "a detached sign": sine(backward=through(lambda x: x * x.detach().sign())),
    "another Function": sine(backward=through(lambda x: x, Cosine.apply)),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(3, 3).double(), function
        self.x = torch.randn(4, 3).double()

    def forward(self):
        return self.function(self.layer(self.x), self.x + 1)


def losses(model):
    return model().square().sum(1)


@pytest.mark.parametrize("name", HIDING)
def test_a_hidden_term_is_refused(name):
    model = Model(HIDING[name].apply)
    for use in (
        lambda h: h.diagonal(),
        lambda h: h.matvec(torch.ones(12)),
        lambda h: h.hutchinson(),
    ):
        with pytest.raises(eg.EachgradError, match="SineBackward has no second derivative"):
            use(eg.hessian(losses(model), model))


@pytest.mark.parametrize("name", HIDING)
def test_the_gauss_newton_matrix_needs_no_such_term(name):
    model, stock = Model(HIDING[name].apply), Model(plain_forward)
    truth = ExplicitGGN(stock(), stock.x, F.mse_loss, trainable(stock))
    assert_ggn_exact(eg.ggn(model(), model.x, F.mse_loss, model), truth)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", SHOWING)
def test_a_backward_that_hides_nothing_is_exact(name, checkpointed):
    apply, stock = SHOWING[name].apply, Model(plain_forward)
    model = Model(
        lambda *xs: checkpoint(apply, *xs, use_reentrant=False) if checkpointed else apply(*xs)
    )
    matrix, v = hessian(losses(stock).sum(), trainable(stock)), torch.randn(12).double()
    curvature = eg.hessian(losses(model), model)
    assert_close(joined(curvature.diagonal()), matrix.diag(), 1e-10)
    assert_close(curvature.matvec(v), matrix @ v, 1e-10)


def test_a_saved_output_is_exact():
    class Power(Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(y := (x * scale).exp(), x)
            return y

        @staticmethod
        def backward(ctx, grad):
            y, x = ctx.saved_tensors
            return None, (grad * y * x).sum(0)

    x, scale = torch.randn(4, 3).double(), torch.randn(3).double().requires_grad_()
    expected = hessian((x * scale).exp().sum(), {"scale": scale}).diag()
    found = eg.hessian(Power.apply(x, scale).sum(1), {"scale": scale}).diagonal()
    assert_close(found["scale"], expected, 1e-10)


def test_a_criterion_with_a_hidden_term_is_refused():
    model = Model(plain_forward)
    with pytest.raises(eg.EachgradError, match="no second derivative"):
        eg.ggn(model(), model.x, lambda x, y: HIDING["on ctx"].apply(x, y).exp().sum(), model)


def test_the_drop_in_refuses_wherever_it_needs_the_term():
    model, stock = extend(Model(HIDING["on ctx"].apply)), Model(plain_forward)
    parameters, outputs = list(model.parameters()), model()
    loss = extend(nn.MSELoss())(outputs, model.x)
    for extension, options in [
        (extensions.DiagHessian(), {}),
        (extensions.Variance(), {"create_graph": True}),
    ]:
        with pytest.raises(eg.EachgradError, match=r"uses ctx\.slope"), backpack(extension):
            torch.autograd.grad(loss, parameters, **options)
    with pytest.raises(eg.EachgradError, match=r"uses ctx\.slope"):
        hessian_vector_product(loss, parameters, parameters)
    truth = ExplicitGGN(stock(), stock.x, F.mse_loss, trainable(stock))
    product = ggn_vector_product(loss, outputs, model, parameters)
    assert_close(joined(dict(enumerate(product))), truth.times(joined(trainable(model))), 1e-10)

"""A result outlives the tensors that it came from. In torch 2.10, a Function's node does not."""

import gc

import torch
import torch.nn.functional as F

import eachgrad as eg
from eachgrad.forms import base
from tests.gradients.battery import assert_close


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.saved_tensors[0]).sum(0)


def test_gradients_that_are_worked_out_when_read(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 1)
    x, weight = torch.randn(4, 3).double(), torch.ones(3).double().requires_grad_()
    grads = eg.per_sample(Product.apply(x, weight).sum(1), {"weight": weight})
    gc.collect()
    assert_close(grads.stack()["weight"], x, 1e-12)


def test_curvature():
    x, weight = torch.randn(4, 3).double(), torch.ones(3).double().requires_grad_()
    ggn = eg.ggn(Product.apply(x, weight), x, F.mse_loss, {"weight": weight})
    gc.collect()
    assert_close(ggn.diagonal()["weight"], 2 * x.square().sum(0) / x.numel(), 1e-12)

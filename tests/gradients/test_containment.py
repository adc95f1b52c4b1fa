"""One record's NaN, inf or huge value never reaches the others' gradients."""

import math

import pytest
import torch
from torch.fft import fft, ifft, irfft, rfft
from torch.nn import functional as F

import eachgrad as eg


def pairs(x):
    return torch.view_as_complex(x.reshape(len(x), -1, 2))


def swapped(x, w):
    order = torch.tensor([1, 0, 2] if len(x) > 1 else [0])
    return (x[order] @ w)[order]


LAYERS = {
    "rfft": lambda x, i, w: irfft(rfft(x) * w[0, :3]),
    "fft": lambda x, i, w: ifft(fft(x @ w) * fft(w[1])).real,
    "conjugates": lambda x, i, w: (fft(x).conj() * fft(w[1]).conj()).conj().imag,
    "adjoint": lambda x, i, w: (fft(x @ w).conj() @ fft(w).mH).imag,
    "stft": lambda x, i, w: torch.stft(x, 4, 2, window=w[0], return_complex=True).real.flatten(1),
    "view_as_complex": lambda x, i, w: torch.view_as_real(pairs(x) * pairs(w)[0]).flatten(1),
    "polar": lambda x, i, w: torch.polar(x.abs(), x * w[0]).imag,
    "angle": lambda x, i, w: (torch.complex(x, x * w[0]) * w[1]).angle(),
    "take": lambda x, i, w: w[0].exp().take(i) * x,
    "index": lambda x, i, w: w[0].exp()[i] * x,
    "index_select": lambda x, i, w: w.exp().index_select(0, i[:, 0]) * x,
    "swapped": lambda x, i, w: swapped(x, w),
}
ACTIVATIONS = [torch.tanh, F.hardtanh, torch.square, lambda h: F.relu(h - 100)]


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e20, -3e38])
@pytest.mark.parametrize("layer", LAYERS)
def test_clean_records_keep_their_own_gradients(layer, poison):
    i = torch.tensor([[1, 2, 1, 2], [1, 1, 1, 1], [2, 2, 2, 2]])
    x, w = torch.randn(3, 4) / 2, (torch.randn(4, 4) / 2).requires_grad_()
    x[0] = poison
    for activation in ACTIVATIONS:
        grads = eg.per_sample(activation(LAYERS[layer](x, i, w)).sum(1), {"w": w})
        for n in (1, 2):
            alone = activation(LAYERS[layer](x[n, None].double(), i[n, None], w.double()))
            (expected,) = torch.autograd.grad(alone.sum(), w)
            torch.testing.assert_close(grads.stack()["w"][n], expected, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(grads.norms()[n], expected.norm(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_record_without_a_slope_keeps_its_nan(poison):
    w, i = torch.zeros(3, requires_grad=True), torch.tensor([[1, 2], [1, 1], [2, 2]])
    x = torch.full((3, 2), 0.3)
    x[0] = poison
    norms = eg.per_sample((w.exp().take(i) * x).tanh().sum(1), {"w": w}).norms()
    assert norms[1:].tolist() == pytest.approx([0.6 / math.cosh(0.3) ** 2] * 2)
    assert norms[0].isnan() or (poison == math.inf and norms[0] == 0)


def test_a_nan_record_drops_out_of_a_spectral_filter():
    x, w = torch.randn(65, 16), torch.randn(9, requires_grad=True)
    x[0, 3] = math.nan
    spoilt, clean = (
        eg.clipped_sum(irfft(rfft(rows) * w).square().sum(1), {"w": w}, 1.0) for rows in (x, x[1:])
    )
    assert spoilt.norms[0].isnan()
    torch.testing.assert_close(spoilt.grads, clean.grads)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_model_that_loops_over_its_records_keeps_them_apart(poison):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    x = torch.randn(3, 4)
    x[1, 0] = poison
    spoilt, clean = (
        eg.clipped_sum(torch.stack(list(map(model, rows))).square().sum(1), model, 0.1)
        for rows in (x, x[::2])
    )
    torch.testing.assert_close(spoilt.norms[::2], clean.norms)
    moves = torch.cat([(spoilt.grads[name] - grad).flatten() for name, grad in clean.grads.items()])
    assert moves.norm() <= 0.1 * spoilt.norms[1].isfinite() + 1e-6

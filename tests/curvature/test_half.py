"""float16 under a mean over many pixels, against closed forms in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from tests.gradients.battery import assert_close, joined


@pytest.mark.parametrize("size", [1, 1e-9])
@pytest.mark.parametrize("kind", ["ggn", "hessian"])
def test_a_small_loss_does_not_underflow(kind, size):
    model, x = nn.Linear(2, 1), torch.randn(2, 2**15, 2) + 0.5
    with torch.autocast("cpu", torch.float16):
        outputs = model(x)
    if kind == "ggn":
        criterion = lambda y, t: 1e-3 * F.mse_loss(y, t)  # noqa: E731
        curvature = eg.ggn(outputs, torch.zeros(outputs.shape), criterion, model)
    else:
        curvature = eg.hessian(1e-3 * outputs.float().square().mean((1, 2)) / 2, model)
        assert_close(joined(curvature.diagonal()), _matrix(x).diag(), 5e-3)
    v = size * torch.randn(3)
    assert_close(curvature.matvec(v), _matrix(x) @ v.double(), 5e-3)


def _matrix(x):
    rows = F.pad(x.double().flatten(0, 1), (0, 1), value=1)
    return 2e-3 * rows.T @ rows / len(rows)

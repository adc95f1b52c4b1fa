"""Real models, the drop-in and every kind of clipping under the real compiler."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.privacy.compiling import drop_in, small, twins
from tests.privacy.real_models import MODELS


@pytest.mark.parametrize("build", MODELS)
def test_real_models(build, said):
    tracer = twins(*build(), steps=12, batch_size=10, tolerance=1e-3)
    assert tracer.compiled_passes >= 3, said()
    assert all("compiling" in line for line in said())


def test_masks_autocast_and_a_draw_inside_the_graph(said):
    def losses(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            h = torch.native_dropout(model[0](x), 0.2, True)[0]
            return (model[3](F.dropout(h.tanh(), 0.2)).float() - y).square().sum(1)

    model, (x, y) = small()
    options = {"clipping": "per_layer", "sparsity": 0.5, "mask_every": 6, "steps": 6}
    tracer = twins(model.float(), (x.float(), y.float()), losses, tolerance=2e-2, **options)
    assert tracer.compiled_passes == 4, said()


@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_drop_in(is_in_place, said):
    def loss_of(model, x, y):
        return F.mse_loss(model(x), y)

    model = small(dropout=0.2)[0]
    model = model.compile() or model if is_in_place else torch.compile(model)
    *found, tracer = drop_in(model, loss_of)
    *expected, _ = drop_in(small(dropout=0.2)[0], loss_of)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert tracer.compiled_passes >= 4, said()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tuned_calls_at_every_batch_size(layout, monkeypatch, said):
    monkeypatch.setattr("eachgrad.kernels.cpu.matmul.is_faster", lambda: True)
    monkeypatch.setattr("eachgrad.kernels.cpu.matmul._LEAST_WORK", 1)
    model = nn.Sequential(
        *(nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 32, 3, padding=1)),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(32, 16, 2, 2), nn.Tanh(), nn.Conv2d(16, 2, 1)),
    )

    def losses(model, x):
        return (model(x.contiguous(memory_format=layout)) - x).square().mean((1, 2, 3))

    options = {"steps": 60, "batch_size": 4, "noise_multiplier": 1e-4, "tolerance": 1e-3}
    assert twins(model, (torch.randn(40, 2, 8, 8),), losses, **options).compiled_passes >= 30, (
        said()
    )
    assert all("compiling" in line for line in said())


def test_draws_on_separate_branches_keep_their_order(said):
    def losses(model, x, y):
        h = model[0](x)
        wide, narrow = (torch.native_dropout(t, 0.3, True)[0] for t in (h.repeat(1, 50), h))
        return (model[3](narrow) - y).square().sum(1) + wide.tanh().mean(1)

    assert twins(*small(), losses).compiled_passes == 3, said()

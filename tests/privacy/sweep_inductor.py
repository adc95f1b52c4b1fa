"""Real models, the drop-in and every kind of clipping under the real compiler."""

import pytest
import torch
import torch.nn.functional as F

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

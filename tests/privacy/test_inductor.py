"""The compiled step under the real compiler. sweep_inductor.py has more models."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.privacy.compiling import twins


def test_poisson_batches_are_compiled_once(said):
    def losses(model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")

    convolutions = nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 3)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 3))
    records = torch.randn(20, 16, 8, 8), torch.randint(3, (20,))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    tracer = twins(model, records, losses, steps=12, batch_size=17, tolerance=1e-4)
    assert tracer.compiled_passes >= 4, said()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1

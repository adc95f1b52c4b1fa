"""The faster calls that a trace takes in place of stock ones give the eager update."""

from unittest import mock

import pytest
import torch
from torch import nn

from eachgrad.kernels.cpu import matmul as host
from eachgrad.privacy.tracing import programs
from tests.privacy.compiling import twins

pytestmark = pytest.mark.usefixtures("without_comparisons")

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
POOLING, PRODUCT = {"pooling_grads"}, {"product"}
BLOCKWISE = {"_blockwise", "_blockwise_backward"}

# A layer on four channels, the size of its input, and what takes the place of its calls.
LAYERS = {
    "pool": (nn.MaxPool2d(2), (4, 6), POOLING),
    "pool in 3D": (nn.MaxPool3d(2), (2, 4, 6), POOLING),
    "pool in 1D": (nn.MaxPool1d(2), (6,), set()),
    "pool of an odd side": (nn.MaxPool2d(2), (4, 5), set()),
    "pool that rounds up": (nn.MaxPool2d(2, ceil_mode=True), (4, 6), POOLING),
    "pool that overlaps": (nn.MaxPool2d(2, 1), (4, 6), set()),
    "pool with padding": (nn.MaxPool2d(2, padding=1), (4, 6), set()),
    "pool with dilation": (nn.MaxPool2d(2, dilation=2), (4, 6), set()),
    "pool of one side": (nn.MaxPool3d((1, 2, 2)), (2, 4, 6), set()),
    "pool across channels": (nn.MaxPool3d(2), (4, 6), set()),
    "head": (nn.Conv2d(4, 1, 1), (3, 5), BLOCKWISE),
    "head in 3D": (nn.Conv3d(4, 3, 1, bias=False), (2, 3, 5), BLOCKWISE),
    "wide head": (nn.Conv2d(4, 5, 1), (3, 5), set()),
    "head with a stride": (nn.Conv2d(4, 2, 1, 2), (3, 5), set()),
    "head in groups": (nn.Conv2d(4, 2, 1, groups=2), (3, 5), set()),
    "patches": (nn.Conv2d(4, 2, 2, 2), (4, 6), set()),
    "growth": (nn.ConvTranspose2d(4, 3, (2, 3), (2, 3)), (3, 5), BLOCKWISE),
    "growth in 1D": (nn.ConvTranspose1d(4, 3, 2, 2), (5,), BLOCKWISE),
    "growth in 3D": (nn.ConvTranspose3d(4, 3, (1, 2, 3), (1, 2, 3)), (2, 3, 4), BLOCKWISE),
    "growth by one": (nn.ConvTranspose2d(4, 3, 1), (3, 5), BLOCKWISE),
    "growth after a norm": (
        nn.Sequential(nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 3, 2, 2)),
        (3, 5),
        BLOCKWISE,
    ),
    "growth that overlaps": (nn.ConvTranspose2d(4, 3, 3, 2), (3, 5), set()),
    "growth with a margin": (nn.ConvTranspose2d(4, 3, 2, 2, output_padding=1), (3, 5), set()),
    "linear": (nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3, bias=False)), (5,), PRODUCT),
}


@pytest.fixture
def called(monkeypatch):
    """The names in each traced graph, which runs as it is, with the tuned product at any size."""
    names = set()

    def compiled(module, replays):
        targets = (node.target for node in module.graph.nodes if node.op == "call_function")
        names.update(target.__name__.removesuffix(".default") for target in targets)
        return module.forward

    monkeypatch.setattr(programs, "compiled", compiled)
    with mock.patch.multiple(host, _LEAST_SIDE=1, _LEAST_WORK=1, is_faster=lambda: True):
        yield names


def weighted(model, x):
    """Unlike a sum of squares, it tells where each output lies."""
    output = model(x)
    output.view(len(x), -1)[:, :1].mul_(0.9)  # A result in another layout would lose this.
    output = output.flatten(1)
    return (output * torch.arange(output.shape[1]).cos()).sum(1)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_tuned_only_where_that_gives_the_eager_update(name, called, said):
    layer, size, expected = LAYERS[name]
    model = nn.Sequential(CONVOLUTIONS[len(size)](2, 4, 2), nn.ReLU(), layer)
    records = torch.randn(5, 2, *(side + 1 for side in size))
    assert twins(model, (records,), weighted, 4, tolerance=1e-5).compiled_passes == 2, said()
    assert called & (POOLING | PRODUCT | BLOCKWISE) == expected


def test_pooling_keeps_the_maxima_that_it_found(called):
    def losses(model, x):
        h = model(x)
        pooled = nn.functional.max_pool2d(h, 2)
        h.data.clamp_(max=1.0)
        return pooled.square().sum((1, 2, 3))

    twins(nn.Conv2d(2, 4, 1), (torch.randn(5, 2, 8, 8),), losses, tolerance=1e-5)
    assert not called


def test_a_product_with_other_terms_stays_stock(called):
    def losses(model, x):
        scaled = torch.addmm(model.bias, x, model.weight, beta=0.5, alpha=2)
        return torch.addmm(x, scaled.tanh(), torch.eye(3).flip(0)).square().sum(1)

    assert twins(nn.Linear(3, 3), (torch.randn(5, 3),), losses, tolerance=1e-5).compiled_passes == 3
    assert "addmm" in called

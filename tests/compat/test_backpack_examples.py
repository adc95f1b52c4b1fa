"""The names that BackPACK's tutorials import besides the extensions."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from eachgrad.compat.backpack import backpack, extend, extensions
from eachgrad.compat.backpack.core.derivatives.convnd import weight_jac_t_save_memory
from eachgrad.compat.backpack.custom_module.branching import Parallel
from eachgrad.compat.backpack.custom_module.graph_utils import BackpackTracer
from eachgrad.compat.backpack.custom_module.permute import Permute
from eachgrad.compat.backpack.utils import examples
from tests.compat.backpack_problems import doubles
from tests.curvature.oracle import ExplicitGGN
from tests.zoo import trainable


def test_the_reference_diagonal():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 3)).double()
    model[0].bias.requires_grad_(False)
    x, y, criterion = doubles(4, 3), torch.arange(4) % 3, nn.CrossEntropyLoss()
    expected = ExplicitGGN(model(x), y, criterion, trainable(model)).diagonals().sum(0)
    torch.testing.assert_close(examples.autograd_diag_ggn_exact(x, y, model, criterion), expected)
    chosen = torch.tensor([14, 0], dtype=torch.int32)
    found = examples.autograd_diag_ggn_exact(x, y, model, criterion, idx=chosen)
    torch.testing.assert_close(found, expected[chosen])


def test_a_traced_model_shows_its_modules_and_still_works():
    model = extend(
        nn.Sequential(nn.Conv1d(2, 2, 1), Parallel(nn.Identity(), nn.Tanh()), Permute(0, 2, 1))
    )
    called = [node.target for node in BackpackTracer().trace(model).find_nodes(op="call_module")]
    assert called == ["0", "1", "2"]
    with weight_jac_t_save_memory(save_memory=True), backpack(extensions.BatchGrad()):
        model(torch.randn(3, 2, 4)).sum().backward()
    torch.testing.assert_close(model[0].weight.grad_batch.sum(0), model[0].weight.grad)


def test_a_batch_of_mnist(monkeypatch):
    """torchvision is no dependency, so this shows only what is asked of it."""
    pixels, asked = torch.rand(5, 1, 28, 28), {}

    def mnist(root, transform, **options):
        asked.update(options)
        return [(transform(image), label) for label, image in enumerate(pixels)]

    transforms = SimpleNamespace(
        ToTensor=lambda: torch.clone,
        Normalize=lambda mean, deviation: lambda x: (x - mean[0]) / deviation[0],
        Compose=lambda steps: lambda x: steps[1](steps[0](x)),
    )
    monkeypatch.setitem(sys.modules, "torchvision.datasets", SimpleNamespace(MNIST=mnist))
    monkeypatch.setitem(sys.modules, "torchvision.transforms", transforms)
    images, labels = examples.load_one_batch_mnist(batch_size=3, shuffle=False, flat=True)
    torch.testing.assert_close(images, (pixels[:3].flatten(1) - 0.1307) / 0.3081)
    assert (labels.tolist(), asked) == ([0, 1, 2], {"train": True, "download": True})

    monkeypatch.setitem(sys.modules, "torchvision.datasets", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torchvision"):
        examples.get_mnist_dataloader()

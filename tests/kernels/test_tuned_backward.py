import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import eachgrad
from eachgrad.kernels.cpu.winograd import launch
from tests.gradients.battery import assert_exact, one_pass_per_loss


def network(dims=2):
    conv = {2: nn.Conv2d, 3: nn.Conv3d}[dims]
    layers = [conv(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh(), conv(16, 24, 3)]
    return nn.Sequential(*layers, nn.SiLU(), conv(24, 40, 3, padding=2, bias=False))


def squares(model, x):
    return model(x).square().flatten(1).mean(1)


def frames(model, x):
    return squares(model, x.flatten(0, 1)).view(len(x), -1).sum(1)


def checkpointed(model, x):
    return squares(lambda x: checkpoint(model, x, use_reentrant=False), x)


def side_by_side(model, x):
    """The samples share one image, with gaps wider than the kernels reach."""
    strip = F.pad(model[0](x), (0, 5)).permute(1, 2, 0, 3).flatten(2)[None]
    outputs = F.conv2d(strip, model[3].weight, padding=1)[0].unflatten(2, (len(x), -1))
    return outputs[..., : x.shape[-1]].square().mean((0, 1, 3))


@pytest.fixture
def input_kernel():
    with mock.patch.object(launch, "input_grads", wraps=launch.input_grads) as spy:
        yield spy


@pytest.mark.parametrize(
    ("losses", "dims", "shape", "tuned_calls"),
    [
        (squares, 2, (3, 3, 41, 38), 2),
        (squares, 2, (1, 3, 7, 6), 2),
        (squares, 3, (2, 3, 5, 9, 8), 2),
        (frames, 2, (2, 3, 3, 9, 8), 2),
        (frames, 3, (2, 2, 3, 4, 5, 5), 2),
        (checkpointed, 2, (3, 3, 9, 8), 0),
        (side_by_side, 2, (3, 3, 6, 6), 0),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_float32_agrees_with_float64(input_kernel, losses, dims, shape, tuned_calls, frozen):
    model, x = network(dims), torch.randn(shape)
    model[3].requires_grad_(not frozen)
    exact = copy.deepcopy(model).double()
    trained = {name: p for name, p in exact.named_parameters() if p.requires_grad}
    expected = one_pass_per_loss(losses(exact, x.double()), trained)
    assert_exact(eachgrad.per_sample(losses(model, x), model), expected, 1e-4)
    assert input_kernel.call_count == tuned_calls


def test_one_switch_turns_every_tuned_kernel_off():
    model, x = network(), torch.randn(4, 3, 40, 40)
    tuned = eachgrad.clipped_sum(squares(model, x), model, 0.1)
    with (
        eachgrad.tuned_kernels(False),
        mock.patch("eachgrad.kernels.cpu.compiling.run_on_threads", side_effect=AssertionError),
    ):
        assert "Winograd" not in str(eachgrad.explain(squares(model, x), model))
        stock = eachgrad.clipped_sum(squares(model, x), model, 0.1)
    assert "Winograd" in str(eachgrad.explain(squares(model, x), model))
    torch.testing.assert_close(tuple(tuned), tuple(stock), rtol=1e-4, atol=1e-6)


def test_a_failed_pass_leaves_torch_as_it_was(input_kernel):
    model, x = network(), torch.randn(2, 3, 8, 8)
    losses, input_kernel.side_effect = squares(model, x), MemoryError
    with pytest.raises(MemoryError):
        eachgrad.per_sample(losses, model, retain_graph=True)
    assert torch._C._len_torch_dispatch_stack() == 0
    losses.sum().backward()
    assert input_kernel.call_count == 1

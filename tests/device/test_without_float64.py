"""A device like Apple's GPU: it has no Triton, no tensor cores and no float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import eachgrad as eg
from eachgrad.kernels import devices
from tests import zoo
from tests.device.test_trainer import clipped_mean_alone, gradient, problem, trainer_for
from tests.gradients.battery import assert_close, in_dtype, joined, losses_of

CASES = zoo.CASES | zoo.RAGGED


class WithoutFloat64(TorchDispatchMode):
    """A Python number that autograd saved is a float64 scalar, which stays on the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.dtype == torch.float64 and tensor.dim() for tensor in tensors), func
        return result


@pytest.fixture(autouse=True)
def another_device(monkeypatch):
    monkeypatch.setitem(devices.KINDS, "cpu", devices.DeviceKind.OTHER)


@pytest.mark.parametrize("name", CASES)
def test_the_zoo(name):
    case = CASES[name]()
    rows, case = joined(zoo.oracle(case), 1), in_dtype(case, torch.float32)
    losses = losses_of(case)
    with WithoutFloat64():
        grads = eg.per_sample(losses, case.model)
        norms, gram, variance = grads.norms(), grads.gram(), grads.variance()
        total = grads.sum(norms)
    assert_close(gram, rows @ rows.T, 1e-4)
    assert_close(joined(variance), rows.var(0, correction=0), 1e-4)
    assert_close(joined(total), rows.norm(dim=1) @ rows, 1e-4)


@pytest.mark.parametrize("name", ["language", "images"])
def test_a_private_step(name):
    model, data = problem(name)
    expected = clipped_mean_alone(model, data)
    with WithoutFloat64():
        trainer_for(model, data, "cpu", noise_multiplier=1e-5).step()
    assert (gradient(model) - expected).norm() < 1e-3 * expected.norm()

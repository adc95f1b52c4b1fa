"""One process, in float64, is the oracle for a sharded model."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor

from eachgrad.parallel import GatherWarning, shard
from eachgrad.releases import dtensor_has_second_derivatives

SPLITS = ["out_channels", "in_channels", "height"]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same(actual, expected):
    """Equal but for rounding. Takes tensors, or lists or dicts of them."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual = {name: whole(value) for name, value in actual.items()}
        values = list(expected.values())
    elif isinstance(expected, list | tuple):
        actual, values = [whole(value) for value in actual], expected
    else:
        actual, values = whole(actual), [expected]
    sizes = [v.detach().double().nan_to_num(0, 0, 0).abs().max() for v in values if v.numel()]
    scale = float(max(sizes, default=0))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11 * scale, equal_nan=True)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unsettled(model):
    """The model in float64, with no parameter left at a value that could hide a mistake."""
    model = model.double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def sharded_copy(model, mesh, split, **options):
    return shard(copy.deepcopy(model), mesh, split, **options)


@contextmanager
def no_gathering():
    with warnings.catch_warnings():
        warnings.simplefilter("error", GatherWarning)
        yield


def derivatives(model, inputs, second=True):
    """The output, a loss's gradients, and the gradients of their squared norm."""
    second = second and dtensor_has_second_derivatives()
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    torch.manual_seed(1)
    output = whole(model(*inputs))
    loss = (output.sin() * torch.arange(output.numel()).view(output.shape).cos()).sum()
    options = {"allow_unused": True, "materialize_grads": False}

    def gradients(scalar, **graph):
        found = torch.autograd.grad(scalar, leaves, **options, **graph)
        return [whole(gradient) for gradient in found if gradient is not None]

    first = gradients(loss, create_graph=second)
    return [output], first, gradients(sum(g.square().sum() for g in first)) if second else []


def assert_matches_one_process(mesh, model, split, *inputs, second=True):
    model = unsettled(model)
    sharded = sharded_copy(model, mesh, split)
    expected = derivatives(model, inputs, second)
    for actual, wanted in zip(derivatives(sharded, inputs, second), expected, strict=True):
        assert_same(actual, wanted)
    return sharded

"""Small problems, each built from the modules of either library, and a way to run one."""

from importlib import import_module

import pytest
import torch
from torch import nn

OURS, THEIRS = "eachgrad.compat.backpack", "backpack"
N = 4


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def custom(library, name, kind):
    return getattr(import_module(f"{library}.custom_module.{name}"), kind)


def mlp(library):
    layers = [nn.Linear(3, 5), nn.Sigmoid(), nn.Dropout(0.3), nn.Linear(5, 4), nn.Tanh()]
    return [*layers, nn.Linear(4, 3)], doubles(N, 3)


def cnn(library):
    first = [nn.ZeroPad2d(1), nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(3, 2, 2, padding=1, stride=(1, 2)), nn.Tanh(), nn.AvgPool2d(2, 1)]
    return [*first, *second, nn.Flatten(), nn.Linear(4, 3)], doubles(N, 2, 4, 4)


def conv1d(library):
    layers = [nn.Conv1d(2, 2, 2, dilation=2), nn.Sigmoid(), nn.ConvTranspose1d(2, 3, 3, 2, 1)]
    return [*layers, nn.Flatten(), nn.Linear(15, 3)], doubles(N, 2, 5)


def conv3d(library):
    layers = [nn.ConvTranspose3d(1, 2, 2, dilation=(1, 2, 1)), nn.Tanh(), nn.Conv3d(2, 2, 2)]
    return [*layers, nn.Flatten(), nn.Linear(8, 3)], doubles(N, 1, 1, 1, 2)


def grouped(library):
    layers = [nn.Conv2d(2, 4, 2, groups=2), nn.ELU(), nn.ConvTranspose2d(4, 2, 2, groups=2)]
    pad = custom(library, "pad", "Pad")((1, 0), value=0.5)
    part = custom(library, "slicing", "Slicing")((slice(None), slice(None), 1))
    return [*layers, pad, part, nn.Flatten(), nn.Linear(8, 3)], doubles(N, 2, 3, 3)


def residual(library):
    branch = nn.Sequential(
        nn.Linear(4, 4), nn.Tanh(), custom(library, "scale_module", "ScaleModule")(0.5)
    )
    block = custom(library, "branching", "Parallel")(nn.Identity(), branch)
    return [nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), block, nn.Linear(4, 3)], doubles(N, 3)


def recurrent(library):
    first, permute = (
        custom(library, "reduce_tuple", "ReduceTuple"),
        custom(library, "permute", "Permute"),
    )
    layers = [nn.Embedding(6, 3), nn.RNN(3, 2, batch_first=True), first(0)]
    layers += [nn.LSTM(2, 2, batch_first=True), first(0), permute(0, 2, 1)]
    return [*layers, nn.Flatten(), nn.Linear(6, 3)], torch.randint(6, (N, 3))


def tokens(library):
    return [nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Conv1d(3, 3, 1)], doubles(N, 2, 3)


def one_logit(library):
    return [nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 1)], doubles(N, 3)


def run(library, build, criterion, extension, *arguments, **options):
    """Each parameter's attribute and gradient, from the same script under either library."""
    api = import_module(library)
    torch.manual_seed(0)
    layers, x = build(library)
    model, loss = api.extend(nn.Sequential(*layers).double()), api.extend(criterion)
    outputs = model(x)
    if isinstance(criterion, nn.CrossEntropyLoss):
        targets = torch.randint(3, outputs[:, 0].shape)
    else:
        targets = torch.randint(2, outputs.shape).double()
    instance = getattr(api.extensions, extension)(*arguments, **options)
    with api.backpack(instance):
        loss(outputs, targets).backward()
    values = {name: getattr(p, instance.savefield) for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if callable(values[name]):
            torch.manual_seed(1)  # BackPACK's closures draw random numbers of their own.
            values[name] = values[name](doubles(2, *parameter.shape))
    return values, {name: p.grad for name, p in model.named_parameters()}


@pytest.fixture(autouse=True)
def default_float64():
    """BackPACK makes some of its own tensors in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def attribute(model, name):
    return {key: getattr(p, name) for key, p in model.named_parameters() if hasattr(p, name)}

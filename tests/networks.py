"""Networks that the benchmarks use too."""

from itertools import pairwise

from torch import nn


def mlp(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def small_cnn(outputs: int) -> nn.Sequential:
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU())
        for before, after in [(1, 16), (16, 32), (32, 64)]
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 16, outputs))


def cifar_cnn() -> nn.Sequential:
    """The six-convolution tanh network common in private CIFAR-10 training: 0.55 M parameters."""
    layers: list[nn.Module] = []
    for width_in, width in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(width_in, width, 3, padding=1), nn.Tanh()]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.Tanh(), nn.Linear(128, 10))

"""What a case is, its oracle, and the parts that cases are built from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

N = 5  # Batch size.
VOCAB = 11


@dataclass
class Case:
    """A model and one batch. ``losses(model(*inputs), targets)`` has shape ``[N]``."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    targets: Tensor
    losses: Callable[[Tensor, Tensor], Tensor]
    tolerance: float = 1e-9  # Relative error that still counts as exact.


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def oracle(case: Case) -> dict[str, Tensor]:
    """Gradients ``[N, *shape]`` per trainable parameter, running each sample alone.

    A parameter that a sample does not reach gets zeros.
    """
    params = trainable(case.model)
    rows = []
    for i in range(len(case.targets)):
        output = case.model(*(x[i : i + 1] for x in case.inputs))
        (loss,) = case.losses(output, case.targets[i : i + 1])
        rows.append(torch.autograd.grad(loss, list(params.values()), materialize_grads=True))
    return {
        name: torch.stack(column)
        for name, column in zip(params, zip(*rows, strict=True), strict=True)
    }


CASES: dict[str, Callable[[], Case]] = {}
RAGGED: dict[str, Callable[[], Case]] = {}
MIXING: dict[str, Callable[[], Case]] = {}


def register(registry: dict[str, Callable[[], Case]]):
    """Decorator: file a builder under its own name, and run it with a fixed seed."""

    def decorate(build: Callable[[], Case]) -> Callable[[], Case]:
        @functools.wraps(build)
        def seeded() -> Case:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return build()

        registry[build.__name__] = seeded
        return seeded

    return decorate


def squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return (output - targets).square().flatten(1).mean(1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Classes are on the last dimension. A sequence's tokens are averaged."""
    each = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none")
    return each.reshape(len(each), -1).mean(1)


def floats(*shape: int) -> Tensor:
    return torch.randn(N, *shape, dtype=torch.float64)


def tokens(length: int) -> Tensor:
    return torch.randint(VOCAB, (N, length))


def make_case(model: nn.Module, *inputs: Tensor, losses=squared_error, **options) -> Case:
    """Move parameters off their defaults (ones and zeros hide bugs) and draw targets."""
    model.double()
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.2 * torch.randn_like(p))
        output = model(*inputs)
    if losses is cross_entropy:
        targets = torch.randint(output.shape[-1], output.shape[:-1])
    else:
        targets = torch.randn(output.shape, dtype=torch.float64)
    return Case(model, inputs, targets, losses, **options)


def chain(*layers: nn.Module) -> nn.Sequential:
    """The layers in order, with a tanh between neighbours."""
    return nn.Sequential(*[m for layer in layers for m in (layer, nn.Tanh())][:-1])


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.5 * torch.randn(shape))


case = register(CASES)
ragged = register(RAGGED)
mixing = register(MIXING)


def between_convs(layer: nn.Module) -> Case:
    return make_case(chain(nn.Conv2d(2, 4, 3), layer, nn.Conv2d(4, 2, 1)), floats(2, 6, 8))

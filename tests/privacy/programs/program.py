"""What a user writes, whichever route trains it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass
class Program:
    model: nn.Module
    dataset: list
    losses: Callable  # (model, batch) -> [N]
    collate_fn: Callable | None = None
    after_step: Callable | None = None  # (model, steps taken), as a schedule would be
    rand_on_empty: bool = False  # For a loss that cannot be worked out on no records.


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def seeded(build):
    """Builds the same program every time, and leaves torch's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return build()


def map_floats(function, value):
    """A copy of a record or a batch, with ``function`` applied to its floating-point arrays."""
    if isinstance(value, torch.Tensor):
        return function(value) if value.is_floating_point() or value.is_complex() else value
    if isinstance(value, np.ndarray):
        return map_floats(function, torch.from_numpy(value)).numpy()
    if isinstance(value, Mapping):
        return {key: map_floats(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_floats(function, item) for item in value)
    return value

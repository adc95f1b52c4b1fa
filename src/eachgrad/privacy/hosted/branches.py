"""Branches on a tensor, in code that sees every record at once under ``vmap``."""

import linecache

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.generators import default_generators
from eachgrad.privacy.flow.places import calling_line


class Branches:
    """One that every record takes needs no loop. Make this before the code runs."""

    def __init__(self, device: torch.device) -> None:
        self._generators = default_generators(device)
        self._start = self._states()

    def _states(self) -> list[bytes]:
        with (
            internals.no_function_modes(),
            internals.no_dispatch_modes(),
            internals.no_transforms(),
        ):
            return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def agreed(self, condition: Tensor) -> bool:
        # The loop draws again. To keep only the draws on which all records agree would make each
        # record's chances depend on the others.
        if self._states() != self._start and not _only_raises():
            raise RuntimeError("It branches after a random draw")
        with internals.no_transforms():
            each = internals.functorch.get_unwrapped(condition)
            if each.all():
                return True
            if not each.any():
                return False
        raise RuntimeError("Records take different branches")


def _only_raises() -> bool:
    file, number = calling_line()
    this, following = (linecache.getline(file, number + n).strip() for n in (0, 1))
    return this.startswith("assert ") or (this.startswith("if ") and following.startswith("raise "))

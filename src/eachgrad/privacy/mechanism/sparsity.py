"""Random sparsification (Zhu and Blaschko, 2023). The masks are public, so ε is unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from eachgrad import arguments
from eachgrad.kernels.noise import random_masks
from eachgrad.privacy.mechanism.keystream import Stream


@dataclass(frozen=True)
class Sparsifier:
    """A new mask every ``every`` steps. The first drops nothing, and the last ``final_share``."""

    final_share: float = 0.0
    every: int = 1
    steps: int = 1

    @classmethod
    def create(cls, sparsity: float, mask_every: int, steps: int) -> Self:
        share = arguments.number(
            "sparsity", sparsity, "at least 0 and below 1", lambda x: 0 <= x < 1
        )
        return cls(share, arguments.count("mask_every", mask_every), steps)

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

    def dropped_share(self, step: int) -> float:
        """A lone mask is the last."""
        last = (self.steps - 1) // self.every
        return self.final_share * (step // self.every) / last if last else self.final_share

    def draw(
        self, stream: Stream, step: int, parameters: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Which coordinates to keep. It is empty while nothing is dropped."""
        dropped = self.dropped_share(step)
        if not dropped:
            return {}
        masks = random_masks(list(parameters.values()), dropped, stream)
        return dict(zip(parameters, masks, strict=True))

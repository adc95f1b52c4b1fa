"""Learning a linear map's structure from a few products with it."""

from collections.abc import Callable

import torch
from torch import Tensor


def keeps_apart(product: Callable[[Tensor], Tensor], labels: Tensor, like: Tensor) -> bool:
    """Whether a linear map of tensors like ``like`` links no two elements of different labels.

    Any two labels differ in some bit, so a few products show it. The test is for exact zeros, and
    holds in any precision. A NaN proves nothing: it may be the element's own.
    """
    vector = 1 + noise(like)
    for bit in range(int(labels.max()).bit_length()):
        chosen = (labels >> bit & 1).bool().expand(like.shape)
        for part in (chosen, ~chosen):
            if (product(vector * part).reshape(like.shape).nan_to_num(0) * ~part).any():
                return False
    return True


def noise(like: Tensor) -> Tensor:
    """Values in [0, 1) that are the same each time, and leave the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(like.shape, generator=generator, device="cpu").to(like)

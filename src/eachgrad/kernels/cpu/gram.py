"""Launching the kernel for norms from Gram matrices."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu.gram_sizes import (
    MOST_POSITIONS,
    SPARE,
    STAGE_PITCH,
    WORTH_COMPILING,
    Factor,
)
from eachgrad.kernels.cpu.threads import parts_for, scratch
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock.convolution import patches
from eachgrad.kernels.stock.gram import Factors, guarded

_NO_TAPS = torch.empty(0, dtype=torch.int64, device="cpu")


def suits(left: Tensor, right: Tensor) -> bool:
    positions = max(left.shape[1], right.shape[1])
    large = positions * (left.numel() + right.numel()) >= WORTH_COMPILING
    pays = large and positions <= MOST_POSITIONS and 2 * len(left) >= torch.get_num_threads()
    return pays and cpu.suits(left, right)


def squared_norms(left: Tensor, right: Tensor, taps: Tensor | None, factors: Factors) -> Tensor:
    """With `taps`, the right factor is patches of `right`: tap k of p is right[:, taps[k, p]].

    Taps must keep the positions' order. `factors(rows)` gives those of the samples to be redone.
    """
    from eachgrad.kernels.cpu.gram_kernel import gram_sums

    sides = [side if 1 in side.stride()[1:] else side.contiguous() for side in (left, right)]
    layouts = [Factor(*side.shape[1:], *side.stride()) for side in sides]
    pitches = [layout.positions + SPARE for layout in layouts]
    own = (max(pitches) + SPARE) * STAGE_PITCH + sum(pitch * (pitch + 2) for pitch in pitches)
    samples, own = len(left), own + -own % 16
    sums, parts = left.new_empty(4, samples), parts_for(samples)
    taps = _NO_TAPS if taps is None else taps
    gram_sums(parts, *sides, taps, sums, scratch(parts * own), *layouts, (samples, len(taps), own))
    return guarded(sums[0], sums[1], sums[2], sums[3], factors)


@lru_cache(maxsize=256)
def taps_of(size: tuple[int, ...], output_size: tuple[int, ...], geometry: Geometry) -> Tensor:
    """The pixel that each tap of each output position reads: [taps, positions].

    Padding reads the last spare row, which is zero.
    """
    pixels = math.prod(size)
    one_channel = replace(geometry, weight_shape=(1, 1, *geometry.kernel), groups=1)
    numbers = torch.arange(1, pixels + 1, device="cpu").view(1, 1, *size)
    read = patches(numbers, (1, 1, *output_size), one_channel)[0, 0].T
    return torch.where(read > 0, read - 1, pixels + SPARE - 1).contiguous()

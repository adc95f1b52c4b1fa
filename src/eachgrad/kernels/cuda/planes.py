"""Walking a tensor of [samples, channels, positions], whichever of the last two is adjacent.

A program takes some channels of one sample, over one run of the positions, a tile at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import block, launch, splits

_TILE_VALUES = 2048
_FEWEST_TILES = 4  # In one run.


@dataclass(frozen=True)
class PlaneTile:
    """What a kernel is compiled for."""

    all_channels: int
    channels: int
    positions: int

    @property
    def columns(self) -> int:
        return math.ceil(self.all_channels / self.channels)


class Walk:
    """Kernels take its `extent` (all positions, and those of a run) and its tile last."""

    def __init__(self, x: Tensor) -> None:
        self._samples, channels, positions = x.shape
        if x.stride(2) == 1 and positions > 1:
            along = block(positions, _TILE_VALUES, least=1)
            across = block(channels, _TILE_VALUES // along, least=1)
        else:
            across = block(channels, 64, least=1)
            along = block(positions, _TILE_VALUES // across, least=1)
        self._tile, self._device = PlaneTile(channels, across, along), x.device
        tiles = math.ceil(positions / along)
        self.runs = splits(self._samples * self._tile.columns, tiles, _FEWEST_TILES, x.device)
        self.extent = positions, math.ceil(tiles / self.runs) * along

    def run(self, kernel: Any, *arguments: Any) -> None:
        programs = self._samples * self.runs * self._tile.columns
        launch(kernel, programs, self._device, *arguments, self.extent, self._tile)


@triton.jit
def my_part(extent: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """This program's sample, its row in [samples × runs], its channels and its first position."""
    runs, row = tl.cdiv(extent[0], extent[1]), tl.program_id(0) // T.columns
    channels = tl.program_id(0) % T.columns * T.channels + tl.arange(0, T.channels)
    return (row // runs).to(tl.int64), row.to(tl.int64), channels, row % runs * extent[1]


@triton.jit
def run_end(start: tl.tensor, extent: tl.tuple) -> tl.tensor:
    return tl.minimum(start + extent[1], extent[0])


@triton.jit
def tile_at(first: tl.tensor, channels: tl.tensor, extent: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """The positions of the tile from `first` on, and which of its [channels, positions] exist."""
    positions = first + tl.arange(0, T.positions)
    return positions, (channels < T.all_channels)[:, None] & (positions < extent[0])[None, :]


@triton.jit
def addresses(
    values: tl.tensor,
    strides: tl.tuple,
    sample: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    rows = values + sample * strides[0] + channels.to(tl.int64) * strides[1]
    return rows[:, None] + (positions.to(tl.int64) * strides[2])[None, :]


@triton.jit
def read(
    values: tl.tensor,
    strides: tl.tuple,
    sample: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    exist: tl.tensor,
) -> tl.tensor:
    return tl.load(addresses(values, strides, sample, channels, positions), exist, 0.0).to(
        tl.float32
    )


@triton.jit
def write_pair(
    out: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    T: tl.constexpr,
) -> None:
    """`out` is [samples × runs, 2, channels]."""
    out += row * 2 * T.all_channels + channels
    tl.store(out, first, channels < T.all_channels)
    tl.store(out + T.all_channels, second, channels < T.all_channels)

"""Plan and start the Winograd kernels, for float32 tensors on the CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from eachgrad.kernels.cpu.threads import new_counter, parts_for, scratch
from eachgrad.kernels.cpu.winograd import layout
from eachgrad.kernels.cpu.winograd.layout import (
    BLOCK,
    LINE,
    PANEL,
    POINTS,
    TILE,
    InputWork,
    WeightWork,
    addressed,
    ceil_div,
    rounded_up,
    tiled,
)
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock import convolution as stock
from eachgrad.kernels.switch import vector_lanes

# Tiles in a chunk. Few channels want them all in the second-level cache; many cannot have that,
# and want long sums instead.
_FEW_TILES, _MANY_TILES, _MANY_CHANNELS = 32, 64, 128
_RUN = 64  # outputs of a weight that is transformed as it is needed, for that same cache
# Multiplications that take as long as transforming one channel's tile, and one result.
_PER_TILE, _PER_RESULT = 600, 250
_LEAST_FILLED = 1 / 40
# The transforms mix a tile's pixels, so a huge one that meets only zeros leaves an error where the
# direct method has none. The error is about 1e-6 of the root of the sum of |x|^2 |g|^2 over tiles.
# That sum is usually four times the squared norm; beyond this many times, stock kernels take over.
_MOST_ENERGY = 16**2


class _GroupResults(NamedTuple):
    """What the weight kernel found for each group."""

    norms: NDArray[np.float64]  # squared
    masked_norms: NDArray[np.float64]
    doubtful: list[int]  # the groups whose rounding error may be too large


def pays(g_shape: Sequence[int], geometry: Geometry) -> bool:
    """Whether the kernels apply, and enough of their tiles and panels would be real data."""
    plain = geometry.groups == 1 and {*geometry.stride, *geometry.dilation} == {1}
    if not plain or geometry.kernel[-2:] != (3, 3):
        return False
    outputs, inputs = geometry.weight_shape[:2]
    padded = tile_count(g_shape) * TILE**2 * rounded_up(outputs, PANEL) * rounded_up(inputs, PANEL)
    return math.prod(g_shape[2:]) * outputs * inputs > _LEAST_FILLED * padded


def cost(g_shape: Sequence[int], geometry: Geometry) -> int:
    """What one sample's weight gradient costs, in multiplications."""
    outputs, inputs = (rounded_up(size, PANEL) for size in geometry.weight_shape[:2])
    inputs, tiles = inputs * math.prod(geometry.kernel[:-2]), tile_count(g_shape)
    return (POINTS * tiles + _PER_RESULT) * outputs * inputs + _PER_TILE * tiles * (
        outputs + inputs
    )


def tile_count(shape: Sequence[int]) -> int:
    """How many tiles cover one sample of a [samples, channels, *size] tensor."""
    return math.prod(shape[2:-2]) * ceil_div(shape[-2], TILE) * ceil_div(shape[-1], TILE)


def weight_grads(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    grads = x.new_empty(len(x), *geometry.weight_shape)
    if redo := _run(layout.DENSE, x, g, geometry, len(x), grads).doubtful:
        grads[redo] = stock.weight_grads(x[redo], g[redo], geometry, x.dtype)
    return grads


def squared_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None) -> Tensor:
    mode = layout.NORMS if keep is None else layout.MASKED_NORMS
    blocked = None if keep is None else _blocked(keep.expand(geometry.weight_shape))
    report = _run(mode, x, g, geometry, len(x), x.new_empty(0), keep=blocked)
    norms = torch.from_numpy(report.norms if keep is None else report.masked_norms).float()
    if redo := report.doubtful:
        norms[redo] = stock.dense_norms(x[redo], g[redo], geometry, keep)
    return norms


def weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor | None) -> Tensor:
    # Threads that share out the channels each transform all of x; those that share out the
    # samples each need a sum of their own. The first is cheaper when the weight is the larger.
    tiles = len(g) * tile_count(g.shape)
    groups = 1 if geometry.weight_shape[0] > tiles else parts_for(len(x))
    sums = x.new_empty(groups, *geometry.weight_shape)
    if _run(layout.DENSE, x, g, geometry, groups, sums, weights).doubtful:
        return stock.weighted_sum(x, g, geometry, weights)
    return sums.sum(0) if groups > 1 else sums[0]


def sum_of_squares(x: Tensor, g: Tensor, geometry: Geometry) -> Tensor:
    outputs, inputs, *_ = geometry.weight_shape
    panels = (ceil_div(outputs, PANEL), math.prod(geometry.kernel[:-2]), ceil_div(inputs, PANEL))
    sums = x.new_zeros(parts_for(len(x) * panels[0]), *panels, PANEL, 9, PANEL)
    if _run(layout.SQUARES, x, g, geometry, len(x), sums).doubtful:
        return stock.sum_of_squares(x, g, geometry)
    padded = sums.sum(0).permute(0, 3, 2, 5, 1, 4).flatten(2, 3).flatten(0, 1)
    return padded[:outputs, :inputs].contiguous().view(geometry.weight_shape)


def input_grads(g: Tensor, weight: Tensor, padding: Sequence[int], result: Tensor) -> None:
    """Fill `result`, which is contiguous or channels-last, with the input's gradient."""
    margins = [size - 1 - p for size, p in zip(weight.shape[2:], padding, strict=True)]
    _correlate(g, weight, margins, result, is_forward=False)


def outputs(x: Tensor, weight: Tensor, padding: Sequence[int], result: Tensor) -> None:
    """Fill `result`, which is contiguous or channels-last, with the convolution of x."""
    _correlate(x, weight, padding, result, is_forward=True)


def _correlate(
    g: Tensor, weight: Tensor, margins: Sequence[int], result: Tensor, is_forward: bool
) -> None:
    from eachgrad.kernels.cpu.winograd.input_kernel import input_gradients

    outputs, inputs, kernel, lanes = g.shape[1], result.shape[1], weight.shape[2:], vector_lanes()
    samples, depth = g.shape[0], math.prod(kernel[:-2])
    vectors, panels = ceil_div(outputs, lanes), ceil_div(inputs, PANEL)
    g, g_image = addressed(g, margins)
    image = addressed(result)[1]
    one_chunk = samples * tile_count(result.shape) <= _MANY_TILES
    tiles = _MANY_TILES if one_chunk else _chunk_tiles(depth * outputs)
    tiling = tiled(image, samples, tiles, lanes)
    pieces, threads = samples * tiling.pieces, torch.get_num_threads()
    groups = ceil_div(pieces, tiling.chunk)  # Padded pieces may not fit where their tiles would.
    groups = groups if one_chunk else min(pieces, rounded_up(groups, threads))
    slices = min(panels, max(1, threads // groups))
    run = _RUN // lanes if one_chunk else depth * vectors
    panel_size = POINTS * (run * lanes * PANEL + LINE)
    shared, own = (0, panel_size) if one_chunk else (panel_size, 0)
    tiles_stride = LINE * (tiling.tiles | 1)
    own += tiling.stage_size + POINTS * tiles_stride + depth * vectors * tiling.vector_stride
    sizes = (samples, outputs, inputs, depth, vectors, panels)
    work = InputWork(*sizes, groups, slices, run, shared, tiles_stride, own, int(is_forward))
    parts = parts_for(groups * slices)
    memory = scratch(panels * shared + parts * own), new_counter()
    arguments = (g, weight.contiguous(), result, *memory, g_image, image, tiling, work)
    if shared:
        input_gradients(parts_for(panels), *arguments, True)
    input_gradients(parts, *arguments, False)


def _chunk_tiles(channels: int) -> int:
    return _MANY_TILES if channels >= _MANY_CHANNELS else _FEW_TILES


def _blocked(keep: Tensor) -> Tensor:
    outputs, inputs = keep.shape[:2]
    flat = keep.reshape(outputs, inputs, -1)
    if outputs % PANEL or inputs % PANEL:
        flat = F.pad(flat, (0, 0, 0, -inputs % PANEL, 0, -outputs % PANEL))
    panels = flat.reshape(len(flat) // PANEL, PANEL, flat.shape[1] // PANEL, PANEL, -1, 9)
    return panels.permute(0, 4, 2, 1, 5, 3).contiguous()


def _run(
    mode: int,
    x: Tensor,
    g: Tensor,
    geometry: Geometry,
    groups: int,
    result: Tensor,
    scales: Tensor | None = None,
    keep: Tensor | None = None,
) -> _GroupResults:
    """Run the weight kernel on `groups` equal shares of the batch."""
    from eachgrad.kernels.cpu.winograd.weight_kernel import weight_gradients

    samples, (outputs, inputs, *kernel) = len(x), geometry.weight_shape
    depth, panels = math.prod(kernel[:-2]), (ceil_div(outputs, PANEL), ceil_div(inputs, PANEL))
    (x, x_image), (g, g_image) = addressed(x, geometry.padding), addressed(g)
    group_size, lanes = ceil_div(samples, groups), vector_lanes()
    tiling = tiled(g_image, group_size, _chunk_tiles(min(outputs, depth * inputs)), lanes)
    threads = torch.get_num_threads()
    slices = 1 if groups >= 2 * threads else min(panels[0], threads // math.gcd(groups, threads))
    slice_panels, parts = ceil_div(panels[0], slices), parts_for(groups * slices)
    block_stride = BLOCK if group_size * tiling.pieces > tiling.chunk else 0
    channels = (depth * panels[1] + slice_panels) * PANEL
    own = 2 * BLOCK + POINTS * layout.PRODUCTS_STRIDE + tiling.stage_size
    own += channels // lanes * tiling.vector_stride
    own += slice_panels * depth * panels[1] * block_stride
    sizes = (samples, outputs, inputs, depth, *panels)
    work = WeightWork(mode, *sizes, groups, slices, slice_panels, block_stride, own)
    scales = x.new_ones(samples) if scales is None else scales.to(x).expand(samples).contiguous()
    keep = x.new_empty(0, dtype=torch.bool) if keep is None else keep
    report = np.zeros((groups, slices, 3))
    memory = (result, torch.from_numpy(report), scratch(parts * own), new_counter())
    weight_gradients(parts, x, g, scales, keep, *memory, x_image, g_image, tiling, work)
    norms, masked_norms, energies = report.sum(1).T.copy()
    trusted = np.isfinite(energies) & (energies / _MOST_ENERGY <= norms)
    return _GroupResults(norms, masked_norms, np.flatnonzero(~trusted).tolist())

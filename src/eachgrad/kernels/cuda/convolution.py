"""Per-sample gradients of a convolution's weight, as a product over patches that are never formed.

A program owns one tile of one group's gradient: rows are a patch's values, with each tap's channels
adjacent, and columns are output channels. It walks the output's positions one box at a time. The
three kernels differ in what becomes of the tile: it is written out, squared, or weighted and added.
Sizes and strides are arguments, so a new image size or sequence length needs no compilation.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import VECTOR, block, launch, splits
from eachgrad.kernels.cuda.proof import Proven
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock import convolution as stock
from eachgrad.kernels.stock import outer as stock_outer

Three = tuple[int, ...]  # Depth, height and width. Missing dimensions come first.
_EXACT = "tf32x3"  # float32's precision, from three products on tensor cores.
_FEWEST_BOXES = 16  # In one run, or its tile costs more to store than to compute.


@dataclass(frozen=True)
class ProductTiling:
    """What a kernel is compiled for."""

    inputs: int  # Channels in one group.
    outputs: int
    groups: int
    kernel: Three
    stride: Three
    padding: Three
    dilation: Three
    box: Three
    rows: int
    columns: int
    precision: str

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def patch(self) -> int:
        return self.taps * self.inputs

    @property
    def size(self) -> int:
        return self.groups * self.outputs * self.patch

    @property
    def positions(self) -> int:
        return math.prod(self.box)

    @property
    def row_tiles(self) -> int:
        return math.ceil(self.patch / self.rows)

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.outputs / self.columns)

    @property
    def tiles(self) -> int:
        return self.groups * self.row_tiles * self.column_tiles


@triton.jit
def _tile(T: tl.constexpr) -> tl.tuple:
    """This program's group, rows and columns, and its number among those with the same tile."""
    tile = tl.program_id(0) % T.tiles
    rows = tile % T.row_tiles * T.rows + tl.arange(0, T.rows)
    columns = tile // T.row_tiles % T.column_tiles * T.columns + tl.arange(0, T.columns)
    group = (tile // (T.row_tiles * T.column_tiles)).to(tl.int64)
    return group, rows, columns, (tl.program_id(0) // T.tiles).to(tl.int64)


@triton.jit
def _box_product(
    total: tl.tensor,
    x: tl.tensor,
    g: tl.tensor,
    x_layout: tl.tuple,
    g_layout: tl.tuple,
    sample: tl.tensor,
    number: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """`total`, plus the tile's product over one box. A layout is three sizes and five strides."""
    group, rows, columns, _ = _tile(T)
    channels = group * T.inputs + rows % T.inputs
    x += (channels * x_layout[4])[None, :]
    g += ((group * T.outputs + columns) * g_layout[4])[None, :]
    in_x, in_g = (rows < T.patch)[None, :], (columns < T.outputs)[None, :]
    x_start, g_start = sample * x_layout[3], sample * g_layout[3]
    position, tap = tl.arange(0, T.positions), rows // T.inputs
    for dim in tl.static_range(2, -1, -1):
        boxes = tl.cdiv(g_layout[dim], T.box[dim])
        corner = number % boxes * T.box[dim]
        within = (position % T.box[dim])[:, None]
        read = within * T.stride[dim]
        if T.kernel[dim] > 1 or T.padding[dim] > 0:
            read += (tap % T.kernel[dim] * T.dilation[dim] - T.padding[dim])[None, :]
            place = corner * T.stride[dim] + read
            in_x &= (place >= 0) & (place < x_layout[dim])
        in_x &= corner + within < g_layout[dim]
        in_g &= corner + within < g_layout[dim]
        x += read.to(tl.int64) * x_layout[5 + dim]
        g += within.to(tl.int64) * g_layout[5 + dim]
        x_start += corner.to(tl.int64) * T.stride[dim] * x_layout[5 + dim]
        g_start += corner.to(tl.int64) * g_layout[5 + dim]
        number, position, tap = number // boxes, position // T.box[dim], tap // T.kernel[dim]
    patches, grads = tl.load(x + x_start, in_x, 0.0), tl.load(g + g_start, in_g, 0.0)
    return tl.dot(tl.trans(patches), grads, total, input_precision=T.precision)


@triton.jit
def _places(T: tl.constexpr, CHANNELS_LAST: tl.constexpr) -> tl.tuple:
    """Where the tile's values lie in a weight, and which of them exist."""
    group, rows, columns, _ = _tile(T)
    within = rows if CHANNELS_LAST else rows % T.inputs * T.taps + rows // T.inputs
    places = ((group * T.outputs + columns) * T.patch)[None, :] + within[:, None]
    return places, (rows < T.patch)[:, None] & (columns < T.outputs)[None, :]


@triton.jit(do_not_specialize=["boxes", "runs"])
def _write(
    x: tl.tensor,
    g: tl.tensor,
    x_layout: tl.tuple,
    g_layout: tl.tuple,
    out: tl.tensor,
    boxes: tl.tensor,
    runs: tl.tensor,
    T: tl.constexpr,
) -> None:
    _, _, _, turn = _tile(T)
    first = (turn % runs).to(tl.int32) * tl.cdiv(boxes, runs)
    total = tl.full((T.rows, T.columns), 0.0, tl.float32)
    for number in range(first, tl.minimum(first + tl.cdiv(boxes, runs), boxes)):
        total = _box_product(total, x, g, x_layout, g_layout, turn // runs, number, T)
    places, exist = _places(T, True)
    tl.store(out + turn * T.size + places, total, exist)


@triton.jit(do_not_specialize=["boxes"])
def _square(
    x: tl.tensor,
    g: tl.tensor,
    x_layout: tl.tuple,
    g_layout: tl.tuple,
    keep: tl.tensor,
    doubts: tl.tensor,
    out: tl.tensor,
    boxes: tl.tensor,
    T: tl.constexpr,
) -> None:
    """With `doubts`, only the samples whose doubt is not negative are worked out."""
    _, _, _, sample = _tile(T)
    if doubts is not None:  # noqa: SIM102 (the outer test is settled while compiling)
        if tl.load(doubts + sample) < 0:
            return
    total = tl.full((T.rows, T.columns), 0.0, tl.float32)
    for number in range(boxes):
        total = _box_product(total, x, g, x_layout, g_layout, sample, number, T)
    places, counted = _places(T, False)
    if keep is not None:
        counted = tl.load(keep + places, counted, 0) != 0
    tl.store(out + tl.program_id(0), tl.sum(tl.where(counted, total * total, 0.0)))


@triton.jit(do_not_specialize=["boxes", "count", "each"])
def _weigh(
    x: tl.tensor,
    g: tl.tensor,
    x_layout: tl.tuple,
    g_layout: tl.tuple,
    weights: tl.tensor,
    out: tl.tensor,
    boxes: tl.tensor,
    count: tl.tensor,
    each: tl.tensor,
    T: tl.constexpr,
) -> None:
    """The weight meets a float32 product, so no factor is rounded once its norm is known."""
    _, _, _, run = _tile(T)
    first, zeros = run.to(tl.int32) * each, tl.full((T.rows, T.columns), 0.0, tl.float32)
    total = zeros
    for turn in range(tl.minimum(each, count - first) * boxes):
        sample = (first + turn // boxes).to(tl.int64)
        part = _box_product(zeros, x, g, x_layout, g_layout, sample, turn % boxes, T)
        weight = tl.load(weights + sample)
        total = tl.where(weight == 0, total, total + weight * part)
    places, exist = _places(T, False)
    tl.store(out + run * T.size + places, total, exist)


def _three(values: Any, missing: int) -> Three:
    return (missing,) * (3 - len(values)) + tuple(values)


@lru_cache(maxsize=1024)
def _tiling(
    geometry: Geometry, size: Three, itemsize: int, precision: str
) -> tuple[ProductTiling, int]:
    """The tiling for an output of `size`, and its number of boxes."""
    depth, height, width = size
    positions = block(math.prod(size), 128 // itemsize)
    # Short rows waste less beyond the edge, but a row of 16 values still fills a memory sector.
    longest = positions if depth * height == 1 else 8 if width % 16 == 8 else 16
    across = block(width, longest, least=1)
    down = block(height, positions // across, least=1)
    deep = block(depth, positions // (across * down), least=1)
    box = deep, down, positions // (deep * down)
    outputs = geometry.weight_shape[0] // geometry.groups
    settings = (geometry.kernel, 1), (geometry.stride, 1), (geometry.padding, 0)
    kernel, stride, padding = (_three(*setting) for setting in settings)
    channels = geometry.weight_shape[1], outputs, geometry.groups
    tile = block(geometry.patch_size, 128), block(outputs, 128 if itemsize == 2 else 64)
    dilation = _three(geometry.dilation, 1)
    tiling = ProductTiling(*channels, kernel, stride, padding, dilation, box, *tile, precision)
    return tiling, math.prod(math.ceil(n / side) for n, side in zip(size, box, strict=True))


def _loadable(tensor: Tensor, channels: int, is_shifted: bool) -> Tensor:
    """16-bit values load quickly only as aligned vectors, along the channels or a row."""
    has_rows = tensor.stride(-1) == 1 and tensor.shape[-1] % 16 == 0 and not is_shifted
    if tensor.itemsize > 2 or tensor.stride(1) == 1 or has_rows or channels % VECTOR:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _layout(tensor: Tensor) -> tuple[int, ...]:
    steps = [step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return *_three(tensor.shape[2:], 1), tensor.stride(0), steps[1], *_three(steps[2:], 0)


class _PatchProduct:
    def __init__(self, x: Tensor, g: Tensor, geometry: Geometry, precision: str = _EXACT) -> None:
        precision = precision if x.itemsize == 4 else "tf32"  # Narrow factors ignore it.
        self.tiling, self.boxes = _tiling(geometry, _three(g.shape[2:], 1), x.itemsize, precision)
        self._x = _loadable(x, self.tiling.inputs, not geometry.is_pointwise)
        self._g = _loadable(g, self.tiling.outputs, False)

    def run(self, kernel: Any, turns: int, *arguments: Any) -> None:
        x, g, tiling = self._x, self._g, self.tiling
        given = x, g, _layout(x), _layout(g), *arguments, tiling
        warps = 8 if tiling.rows * tiling.columns * x.itemsize >= 2**15 else 4
        launch(kernel, turns * tiling.tiles, x.device, *given, num_warps=warps, num_stages=3)


def _weight_grads(x: Tensor, g: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """As in a plain step, float32 is multiplied as TF32 if cuDNN is allowed to."""
    is_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    product, count = _PatchProduct(x, g, geometry, "tf32" if is_tf32 else _EXACT), len(x)
    runs = splits(count * product.tiling.tiles, product.boxes, _FEWEST_BOXES, x.device)
    outputs, inputs, *kernel = geometry.weight_shape
    shape = count, runs, outputs, *kernel, inputs
    may_split = product.boxes >= 2 * _FEWEST_BOXES  # Whether it does depends on the other records.
    out = x.new_empty(shape, dtype=torch.float32 if may_split else dtype)
    product.run(_write, count * runs, out, product.boxes, runs)
    return (out[:, 0] if runs == 1 else out.sum(1)).movedim(-1, 2)


def tile_squares(
    x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None, doubts: Tensor | None
) -> Tensor:
    """[samples, tiles]"""
    product = _PatchProduct(x, g, geometry)
    out = x.new_empty(len(x), product.tiling.tiles, dtype=torch.float32)
    keep = None if keep is None else keep.contiguous()
    product.run(_square, len(x), keep, doubts, out, product.boxes)
    return out


def _squared_norms(x: Tensor, g: Tensor, geometry: Geometry, keep: Tensor | None) -> Tensor:
    return tile_squares(x, g, geometry, keep, None).sum(1)


def _weighted_sum(x: Tensor, g: Tensor, geometry: Geometry, weights: Tensor) -> Tensor:
    product, count = _PatchProduct(x, g, geometry), len(x)
    fewest = math.ceil(_FEWEST_BOXES / product.boxes)
    runs = splits(product.tiling.tiles, count, fewest, x.device)
    out = x.new_empty(runs, *geometry.weight_shape, dtype=torch.float32)
    sizes = product.boxes, count, math.ceil(count / runs)
    product.run(_weigh, runs, weights.contiguous(), out, *sizes)
    return out[0] if runs == 1 else out.sum(0)


def _outer_sum(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """A linear layer is a convolution of one tap over its positions."""
    geometry = Geometry.of_product(left.shape[2], right.shape[2])
    return _weighted_sum(right.mT, left.mT, geometry, weights)[..., 0]


weight_grads = Proven("convolution", _weight_grads, stock.weight_grads)
squared_norms = Proven("product norms", _squared_norms, stock.dense_norms)
weighted_sum = Proven("weighted sum", _weighted_sum, stock.weighted_sum)
outer_sum = Proven("weighted sum", _outer_sum, stock_outer.weighted_sum)

"""Move pieces of images to and from the stage, and transform their tiles.

The stage holds one vector of channels of one piece, as [rows, columns, lanes], with its padding
written out as zeros. Each row has room for a vector's worth of columns beyond its end.
"""

from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import helper, routine
from eachgrad.kernels.cpu.emitting import unrolled
from eachgrad.kernels.cpu.products import interleave
from eachgrad.kernels.cpu.winograd.layout import TILE, Image, Tiling
from eachgrad.kernels.cpu.winograd.transforms import from_inputs, from_outputs, transform_square

_SMALL_PLANE = 256  # values

# A piece's sample, plane, top and left, and its rows and columns of tiles.
PiecePlace = tuple[int, int, int, int, int, int]


@routine
def locate(tiling: Tiling, piece: int) -> PiecePlace:
    strip, plane = piece // tiling.across, piece // (tiling.across * tiling.down)
    row = (strip - plane * tiling.down) * tiling.piece_rows
    column = (piece - strip * tiling.across) * tiling.piece_columns
    rows = min(tiling.piece_rows, tiling.rows - row)
    columns = min(tiling.piece_columns, tiling.columns - column)
    return plane // tiling.depth, plane % tiling.depth, TILE * row, TILE * column, rows, columns


@helper
def _prefetch_next_channels(pixel: Any, stride: int) -> None:
    """Small planes end before the hardware guesses the next. Large ones would evict each other."""
    if stride <= _SMALL_PLANE:
        for channel in range(v.lanes(pixel)):
            v.prefetch(pixel, (v.lanes(pixel) + channel) * stride)


@routine
def _stage(
    data: Any, image: Image, place: PiecePlace, channel: int, tap: int, halo: int, stage: Any
) -> Any:
    """Copy a piece, and `halo` more rows and columns, to the stage. Return its rows' stride."""
    v.keep_small(data)
    sample, plane, top, left, rows, columns = place
    plane, top, left = plane + tap - image.front, top - image.top, left - image.left
    lanes, channels, right = v.lanes(data), image.channels - channel, left + TILE * columns + halo
    pitch = (right - left + lanes) * lanes
    first, last = max(left, 0), min(right, image.width)
    present = channels > 0 and 0 <= plane < image.depth and first < last
    start = sample * image.sample_stride + channel * image.channel_stride
    for row in range(TILE * rows + halo):
        target, done = v.shifted(stage, row * pitch - left * lanes), left
        if present and 0 <= top + row < image.height:
            v.clear(target, left * lanes, first - left)
            offset = start + plane * image.plane_stride + (top + row) * image.row_stride
            source, done = v.shifted(data, offset), last
            if image.column_stride != 1:
                for column in range(first, last):
                    pixel = v.load_part(source, column * image.column_stride, channels)
                    v.store(target, column * lanes, pixel)
            else:
                for column in range(first, last, lanes):
                    a, b = v.shifted(source, column), v.shifted(target, column * lanes)
                    _prefetch_next_channels(a, image.channel_stride)
                    if channels >= lanes and column + lanes <= image.width:
                        interleave(a, image.channel_stride, b, lanes, None, None)
                    else:
                        interleave(a, image.channel_stride, b, lanes, channels, last - column)
        v.clear(target, done * lanes, right - done)
    return pitch


@unrolled
def _transform_tile(
    corner: Any, pitch: Any, scale: Any, target: Any, point_stride: Any, energy: Any
) -> None:
    """Transform 6 x 6 inputs if `scale` is None, or else 4 x 4 outputs times `scale`.

    Their squares are added to the vector at `energy`, unless that is None.
    """
    squares: dict[int, Any] = {}  # a chain of additions for each pair of columns

    def read(row: int, column: int) -> Any:
        pixel = v.load(corner + pitch * row, column * corner.lanes)
        pixel = pixel if scale is None else pixel * scale
        if energy is not None:
            chain = squares.get(column // 2)
            squares[column // 2] = pixel * pixel if chain is None else chain + pixel * pixel
        return pixel

    def write(row: int, column: int, value: Any) -> None:
        v.store(target + point_stride * (6 * row), point_stride * column, value)

    transform, side = (from_inputs, TILE + 2) if scale is None else (from_outputs, TILE)
    transform_square(transform, side, read, write)
    if energy is not None:
        v.store(energy, 0, sum(squares.values(), v.load(energy, 0)))


@unrolled
def _of_tile(energies: Any, tile: Any) -> Any:
    return None if energies is None else energies + tile * energies.lanes


@routine
def transform_inputs(
    data: Any,
    image: Image,
    tiling: Tiling,
    place: PiecePlace,
    channel: int,
    tap: int,
    stage: Any,
    target: Any,
    energies: Any,
) -> None:
    """Transform what a piece's tiles read, at depth `tap` of the kernel, from `channel` on."""
    v.keep_small(data)
    pitch, lanes = _stage(data, image, place, channel, tap, 2, stage), v.lanes(data)
    for row in range(place[4]):
        for column in range(place[5]):
            corner = v.shifted(stage, TILE * (row * pitch + column * lanes))
            energy = _of_tile(energies, row * place[5] + column)
            _transform_tile(corner, pitch, None, target, tiling.point_stride, energy)
            target = v.shifted(target, lanes)


@routine
def transform_outputs(
    data: Any,
    image: Image,
    tiling: Tiling,
    place: PiecePlace,
    channel: int,
    scale: float,
    stage: Any,
    target: Any,
    energies: Any,
) -> None:
    """Transform a piece's tiles times `scale`, from `channel` on."""
    v.keep_small(data)
    pitch, lanes = _stage(data, image, place, channel, 0, 0, stage), v.lanes(data)
    for row in range(place[4]):
        for column in range(place[5]):
            corner = v.shifted(stage, TILE * (row * pitch + column * lanes))
            energy = _of_tile(energies, row * place[5] + column)
            _transform_tile(corner, pitch, scale, target, tiling.point_stride, energy)
            target = v.shifted(target, lanes)


@unrolled
def _separate(source: Any, target: Any, stride: Any, channels: Any, columns: Any) -> None:
    """The inverse of `interleave`."""
    lanes = source.lanes
    for i, row in enumerate(v.transposed([v.load(source, i * lanes) for i in range(lanes)])):
        if channels is None:
            v.store(target, stride * i, row)
        else:
            v.store_part(target, stride * i, row, v.smaller(columns, (channels - i) * lanes))


@routine
def unstage(
    stage: Any, pitch: int, data: Any, image: Image, place: PiecePlace, channel: int
) -> None:
    """Copy the part of a staged piece that lies inside the image."""
    v.keep_small(data)
    sample, plane, top, left, rows, columns = place
    lanes, channels = v.lanes(data), image.channels - channel
    width = min(TILE * columns, image.width - left)
    start = sample * image.sample_stride + channel * image.channel_stride
    start += plane * image.plane_stride + top * image.row_stride + left * image.column_stride
    for row in range(min(TILE * rows, image.height - top)):
        source = v.shifted(stage, row * pitch)
        target = v.shifted(data, start + row * image.row_stride)
        if image.column_stride != 1:
            for column in range(width):
                pixel = v.load(source, column * lanes)
                if channels >= lanes:
                    v.store(target, column * image.column_stride, pixel)
                else:
                    v.store_part(target, column * image.column_stride, pixel, channels)
        else:
            for column in range(0, width, lanes):
                a, b = v.shifted(source, column * lanes), v.shifted(target, column)
                _prefetch_next_channels(b, image.channel_stride)
                if channels >= lanes and column + lanes <= width:
                    _separate(a, b, image.channel_stride, None, None)
                else:
                    _separate(a, b, image.channel_stride, channels, width - column)

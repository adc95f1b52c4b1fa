"""How images are addressed and cut into tiles. Strides and offsets count float32 values."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

TILE = 4  # outputs along a tile's side
POINTS = 36  # values in a transformed tile
PANEL = 16  # channels multiplied at once: one cache line, and a whole number of vectors
BLOCK = PANEL * 9 * PANEL  # a panel of outputs by 3 x 3 taps by a panel of inputs
LINE = 16  # values in a cache line
PRODUCTS_STRIDE = (PANEL + 1) * LINE  # from one point's block of products to the next

DENSE, NORMS, MASKED_NORMS, SQUARES = range(4)

# The most tiles in a piece, and across it, so that its pixels stay in the first-level cache.
PIECE_TILES, _PIECE_COLUMNS = 32, 16


class Image(NamedTuple):
    """A batch of volumes, with either columns or channels adjacent in memory."""

    channels: int
    depth: int
    height: int
    width: int
    sample_stride: int
    channel_stride: int
    plane_stride: int
    row_stride: int
    column_stride: int
    front: int  # zeros before the first plane, row and column
    top: int
    left: int


class Tiling(NamedTuple):
    """Each plane's tiles, cut into rectangular pieces. A chunk of pieces is transformed at once.

    A transformed chunk is laid out as [vectors of channels, points, tiles, lanes].
    """

    depth: int
    rows: int  # of tiles in a plane
    columns: int
    piece_rows: int
    piece_columns: int
    down: int  # pieces in a plane
    across: int
    chunk: int  # pieces
    tiles: int  # room in a chunk
    point_stride: int
    vector_stride: int
    stage_size: int  # room for one vector of channels of a piece's pixels

    @property
    def pieces(self) -> int:
        """In one sample."""
        return self.depth * self.down * self.across


class WeightWork(NamedTuple):
    """An item of work is one group of pieces and one slice of the output panels."""

    mode: int
    samples: int
    outputs: int
    inputs: int
    depth: int  # of the kernel
    output_panels: int
    input_panels: int
    groups: int
    slices: int
    slice_panels: int  # at most
    block_stride: int  # zero if a group is one chunk, so that no block need be kept
    scratch: int  # for each part


class InputWork(NamedTuple):
    """The same for the input's gradient, whose panels are the weight's inputs."""

    samples: int
    outputs: int
    inputs: int
    depth: int
    output_vectors: int
    input_panels: int
    groups: int
    slices: int
    run: int  # vectors of outputs transformed at once
    panel_stride: int  # of the transformed weight; zero if it is transformed as it is needed
    tiles_stride: int  # from one point's products to the next
    scratch: int
    is_forward: int


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def rounded_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def addressed(tensor: Tensor, padding: Sequence[int] = ()) -> tuple[Tensor, Image]:
    """Describe [samples, channels, (depth,) height, width], copied if its strides do not suit."""
    if tensor.stride(-1) != 1 and tensor.stride(1) != 1:
        tensor = tensor.contiguous()
    sizes: Sequence[int] = tensor.shape[1:]
    strides = tensor.stride()
    if len(sizes) == 3:
        sizes, strides = (sizes[0], 1, *sizes[1:]), (*strides[:2], 0, *strides[2:])
    column_stride = strides[-1] if sizes[-1] > 1 else 1
    zeros = (0, 0, 0, *padding)[-3:]
    return tensor, Image._make((*sizes, *strides[:-1], column_stride, *zeros))


@lru_cache(maxsize=1024)
def tiled(output: Image, samples: int, tiles: int, lanes: int) -> Tiling:
    """Cut `samples` outputs into chunks of at most `tiles` tiles, as evenly as they allow."""
    rows, columns = ceil_div(output.height, TILE), ceil_div(output.width, TILE)
    piece_columns = _evenly(columns, min(tiles, _PIECE_COLUMNS))
    piece_rows = _evenly(rows, min(tiles, PIECE_TILES) // piece_columns)
    down, across = ceil_div(rows, piece_rows), ceil_div(columns, piece_columns)
    piece = piece_rows * piece_columns
    chunk = _evenly(samples * output.depth * down * across, tiles // piece)
    room = chunk * piece
    # Odd numbers of cache lines, so that neither points nor vectors compete for one cache set.
    point_stride = LINE * (ceil_div(room * lanes, LINE) | 1)
    stage_size = (TILE * piece_rows + 2) * (TILE * piece_columns + 2 + lanes) * lanes
    cuts = (output.depth, rows, columns, piece_rows, piece_columns, down, across, chunk, room)
    return Tiling(*cuts, point_stride, POINTS * point_stride + LINE, rounded_up(stage_size, LINE))


def _evenly(size: int, most: int) -> int:
    """The smallest part that cuts `size` into as few parts as `most` does."""
    return ceil_div(size, ceil_div(size, most))

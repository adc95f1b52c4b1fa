"""Norms from Gram matrices, with `stock.gram`'s guard against cancellation, and with no wait.

cuBLAS forms the matrices, and one program for each sample adds up their terms and judges the sum.
The kernel for products then runs for the doubtful samples alone: its other programs leave at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.convolution import tile_squares
from eachgrad.kernels.cuda.launching import block, launch
from eachgrad.kernels.cuda.proof import Proven
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.stock import gram as stock
from eachgrad.kernels.stock.products import wide_product


@triton.jit
def _from_grams(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    doubts: tl.tensor,
    positions: tl.tensor,
    GUARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A doubt is −1 for a trusted sum. For another, it is the rounding error of the product."""
    start = tl.program_id(0).to(tl.int64) * positions * positions
    first, second = first + start, second + start
    zeros = tl.zeros((BLOCK,), tl.float32)
    terms, sizes, diagonal, roots = zeros, zeros, zeros, zeros
    for begin in range(0, positions * positions, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        exist = at < positions * positions
        term = tl.load(first + at, exist, 0.0) * tl.load(second + at, exist, 0.0)
        terms, sizes = terms + term, sizes + tl.abs(term)
    for begin in range(0, positions, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        left = tl.load(first + at * (positions + 1), at < positions, 0.0)
        right = tl.load(second + at * (positions + 1), at < positions, 0.0)
        huge = tl.where(left + right > GUARD.huge, tl.sqrt(left + right), 0.0)
        diagonal += left * right
        roots += tl.sqrt(left * right) + huge * GUARD.lost
    total, largest, drift = tl.sum(terms), tl.sum(roots), tl.sum(sizes) * GUARD.drift
    is_trusted = total >= GUARD.share_of_diagonal * tl.sum(diagonal)
    is_trusted &= total >= GUARD.share_of_ceiling * largest * largest
    is_trusted &= drift <= GUARD.most_drift * total
    rounding = GUARD.rounding * (1 + positions / 16) * largest  # The product drifts too.
    tl.store(out + tl.program_id(0), total + drift if GUARD.is_biased else total)
    tl.store(doubts + tl.program_id(0), tl.where(is_trusted, -1.0, rounding))


@triton.jit(do_not_specialize=["tiles"])
def _mend(squares: tl.tensor, doubts: tl.tensor, out: tl.tensor, tiles: tl.tensor) -> None:
    doubt = tl.load(doubts + tl.program_id(0))
    if (doubt >= 0) | (doubt != doubt):
        squares += tl.program_id(0).to(tl.int64) * tiles
        total = tl.zeros((128,), tl.float32)
        for begin in range(0, tiles, 128):
            at = begin + tl.arange(0, 128)
            total += tl.load(squares + at, at < tiles, 0.0)
        norm = tl.sqrt(tl.sum(total)) + doubt
        tl.store(out + tl.program_id(0), norm * norm)


def _squared_norms(left: Tensor, right: Tensor) -> Tensor:
    (count, positions, rows), columns = left.shape, right.shape[2]
    first, second = (wide_product(side, side.mT).contiguous() for side in (left, right))
    out, doubts = (left.new_empty(count, dtype=torch.float32) for _ in range(2))
    guard, size = stock.Guard.of(left.dtype, rows + columns), block(positions**2, 4096)
    given = first, second, out, doubts, positions, guard, size
    launch(_from_grams, count, out.device, *given, num_warps=8)
    squares = tile_squares(right.mT, left.mT, Geometry.of_product(rows, columns), None, doubts)
    launch(_mend, count, out.device, squares, doubts, out, squares.shape[1])
    return out


# The twin only rounds a doubtful norm up, so it must not win by being quicker.
squared_norms = Proven("Gram norms", _squared_norms, stock.squared_norms, timed=False)

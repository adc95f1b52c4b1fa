"""Norms from Gram matrices. cuBLAS forms them; one program for each sample does all the rest.

It is `stock.gram.from_grams` in one launch, with the same guard against cancellation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eachgrad.kernels.cuda.launching import block, launch
from eachgrad.kernels.cuda.proof import Proven
from eachgrad.kernels.stock import gram as stock
from eachgrad.kernels.stock.products import wide_product


@triton.jit
def _from_grams(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    GUARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * positions * positions
    first, second = first + start, second + start
    zeros = tl.zeros((BLOCK,), tl.float32)
    terms, diagonal, roots = zeros, zeros, zeros
    for begin in range(0, positions * positions, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        exist = at < positions * positions
        terms += tl.load(first + at, exist, 0.0) * tl.load(second + at, exist, 0.0)
    for begin in range(0, positions, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        left = tl.load(first + at * (positions + 1), at < positions, 0.0)
        right = tl.load(second + at * (positions + 1), at < positions, 0.0)
        huge = tl.where(left + right > GUARD.huge, tl.sqrt(left + right), 0.0)
        diagonal += left * right
        roots += tl.sqrt(left * right) + huge * GUARD.lost
    total, ceiling = tl.sum(terms), tl.sum(roots) * tl.sum(roots)
    is_trusted = total >= GUARD.share_of_diagonal * tl.sum(diagonal)
    is_trusted &= total >= GUARD.share_of_ceiling * ceiling
    raised = tl.where(total < 0, 0.0, total) + GUARD.slack * ceiling
    tl.store(out + tl.program_id(0), tl.where(is_trusted, total, raised))


def _squared_norms(left: Tensor, right: Tensor) -> Tensor:
    first, second = (wide_product(side, side.mT).contiguous() for side in (left, right))
    out, positions = first.new_empty(len(first)), first.shape[1]
    given = first, second, out, positions, stock.Guard.of(torch.float32)
    launch(_from_grams, len(out), out.device, *given, block(positions**2, 4096), num_warps=8)
    return out


squared_norms = Proven("Gram norms", _squared_norms, stock.squared_norms)

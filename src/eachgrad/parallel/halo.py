"""Keeping a haloed input for the backward pass without keeping a second copy of the shard.

The activation before a convolution usually saves the shard itself. If the convolution saved its
haloed copy too, two ranks would each hold three quarters of one process's activations, not half.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.parallel.partition import Partition


@contextmanager
def saving_in_pieces(
    rows: Tensor, start: int, shard: Tensor, partition: Partition
) -> Iterator[None]:
    """Let autograd save ``rows``, which begin at index ``start``, as the shard and two halos.

    The pieces go through any saved-tensor hooks already in force, such as a checkpoint's.
    """
    if rows is shard or not torch.is_grad_enabled():
        yield
        return
    outer = nodes.packing_hooks()
    keep, restore = outer or (_keep, _restore)
    dim, (own_start, own_stop) = partition.dim, partition.own
    first, end = max(start, own_start), min(start + rows.shape[dim], own_stop)
    # The hooks live as long as the graph, so they must lose their hold on the copy.
    pending = [(rows, shard)]

    def pack(saved: Tensor) -> list[Any]:
        rows, shard = pending[0]
        if saved is not rows or end <= first:
            return [keep(saved)]
        sizes = [first - start, end - first, rows.shape[dim] - (end - start)]
        above, _, below = rows.detach().split(sizes, dim)
        middle = shard.detach().narrow(dim, first - own_start, end - first)
        return [keep(piece) for piece in (above.clone(), middle, below.clone())]

    def unpack(kept: list[Any]) -> Tensor:
        pieces = [restore(piece) for piece in kept]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        pending.clear()


def _keep(x: Tensor) -> tuple[Tensor, int]:
    return x.detach(), internals.version(x)


def _restore(kept: tuple[Tensor, int]) -> Tensor:
    """Autograd does not check the versions of tensors that hooks have packed."""
    x, version = kept
    if internals.version(x) != version:
        raise EachgradError(
            "A sharded convolution's input or weight was modified by an inplace operation before "
            "its gradient was computed. Use an out-of-place operation, or run backward first."
        )
    return x

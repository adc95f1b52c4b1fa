"""Differentiable communication, on plain local tensors.

A tensor is either *whole*, the same on every rank and so is its gradient, or *local*, a rank's own
slice or partial sum. Each function here is linear and its backward is another of them, so
derivatives of any order are right.

| function  | from  | to    | backward   |
| all_sum   | local | whole | fork       |
| fork      | whole | local | all_sum    |
| gather    | local | whole | take       |
| take      | whole | local | gather     |
| exchange  | local | local | exchange   |
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.graph.walk import Collective
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Holdings, Ranks


def all_sum(x: Tensor, ranks: Ranks) -> Tensor:
    """Add up every rank's partial result."""
    return applied(AllSum, x, ranks)


def fork(x: Tensor, ranks: Ranks) -> Tensor:
    """Let each rank use a whole tensor in its own way. The uses' gradients add up."""
    return applied(Fork, x, ranks) if x.requires_grad and torch.is_grad_enabled() else x


def gather(x: Tensor, partition: Partition) -> Tensor:
    """Join the ranks' slices."""
    return applied(Gather, x, partition)


def take(x: Tensor, partition: Partition) -> Tensor:
    """Copy this rank's slice out of a whole tensor."""
    return applied(Take, x, partition)


def exchange(x: Tensor, ranks: Ranks, dim: int, held: Holdings, wanted: Holdings) -> Tensor:
    """Fetch the slices wanted here: a halo, a new partition, or sums of overlapping results."""
    return x if held == wanted else applied(Exchange, x, ranks, dim, held, wanted)


def tabulate(x: Tensor, ranks: Ranks, dim: int, start: int, size: int) -> Tensor:
    """Add ``x`` at index ``start`` into a whole table. For small summaries: it is an all-reduce."""
    return all_sum(pad_along(x, dim, start, size - start - x.shape[dim]), ranks)


def pad_along(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [before, after], value=value)


class AcrossRanks(Collective):
    @staticmethod
    def topology() -> Callable[..., Any]:
        from eachgrad.parallel.per_sample import run_sharded  # It is built on these Functions.

        return run_sharded


def applied(function: type[AcrossRanks], *args: Any) -> Tensor:
    result: Tensor = function.apply(*args)  # type: ignore[no-untyped-call]
    return result


class AllSum(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.combined(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return fork(grad, ctx.ranks), None


class Fork(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_sum(grad, ctx.ranks), None


class Gather(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, x: Tensor, partition: Partition) -> Tensor:
        ctx.partition = partition
        return partition.ranks.transfer(x, partition.dim, partition.holdings, partition.everything)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return take(grad, ctx.partition), None


class Take(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, x: Tensor, partition: Partition) -> Tensor:
        ctx.partition = partition
        start, stop = partition.own
        return x.narrow(partition.dim, start, stop - start).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return gather(grad, ctx.partition), None


class Exchange(AcrossRanks):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ranks: Ranks, dim: int, held: Holdings, wanted: Holdings
    ) -> Tensor:
        ctx.ranks, ctx.dim, ctx.held, ctx.wanted = ranks, dim, held, wanted
        return ranks.transfer(x, dim, held, wanted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return exchange(grad, ctx.ranks, ctx.dim, ctx.wanted, ctx.held), None, None, None, None

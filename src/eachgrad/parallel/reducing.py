"""Reductions over any set of axes, sharded or not."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from eachgrad.arguments import is_integer
from eachgrad.errors import InvalidArgument
from eachgrad.parallel.collectives import AcrossRanks, all_sum, applied, fork, tabulate
from eachgrad.parallel.dtensor import Spread, from_local, settled, to_local
from eachgrad.parallel.ranks import Ranks
from eachgrad.precision import widened

Mode = Literal["sum", "mean", "prod", "max", "min"]


def reduce(
    x: Tensor, dims: int | Iterable[int] | None, mode: Mode = "sum", keepdim: bool = False
) -> Tensor:
    """Reduce ``x`` over ``dims``: None means every axis, and an empty list none.

    A DTensor gives a DTensor, still sharded along the axes that remain. Each rank reduces its own
    shard, and only those results are sent. Gradients are PyTorch's: tied maxima share theirs
    evenly, as for `torch.amax`, and a product's are right where it holds zeros.

    >>> reduce(torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]), (1, -1), "prod")
    tensor([24.])
    """
    axes = _checked_axes(x, dims, mode)
    if not isinstance(x, DTensor):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(reduce, (x,), x, axes, mode, keepdim)
        return reduce_local(x, x.shape, axes, mode, keepdim, [])
    x = settled(x, "reduce")
    across: list[Ranks] = []
    placements: list[Placement] = []
    for mesh_dim, placement in enumerate(x.placements):
        if not isinstance(placement, Shard):
            placements.append(placement)
        elif placement.dim in axes:
            across.append(Ranks(x.device_mesh, mesh_dim, x.device))
            placements.append(Replicate())
        else:
            placements.append(Shard(remaining_dim(placement.dim, axes, keepdim)))
    local = reduce_local(to_local(x), x.shape, axes, mode, keepdim, across)
    shape = _reduced_shape(x.shape, axes, keepdim)
    return from_local(local, Spread(x.device_mesh, tuple(placements), shape))


def reduce_local(
    local: Tensor,
    shape: Sequence[int],
    axes: Sequence[int],
    mode: Mode,
    keepdim: bool,
    across: Sequence[Ranks],
) -> Tensor:
    """Reduce one shard of a tensor of ``shape``; ``across`` share the reduced axes."""
    result_shape = _reduced_shape(local.shape, axes, keepdim)
    count = math.prod(shape[axis] for axis in axes)
    if not axes:  # PyTorch would take that for every axis
        local, axes = local.unsqueeze(-1), [local.ndim]
    if mode == "prod":
        result = _product(local, axes, across)
    elif mode in ("max", "min"):
        result = _extreme(local, axes, mode, across)
    else:
        result = _reducible(local).sum(list(axes))
        for ranks in across:
            result = all_sum(result, ranks)
        if mode == "mean":
            result = result / count
    if local.is_floating_point() or mode in ("max", "min"):
        result = result.to(local.dtype)
    return result if result.shape == result_shape else result.reshape(result_shape)


def remaining_dim(dim: int, removed: Sequence[int], keepdim: bool) -> int:
    return dim if keepdim else dim - sum(axis < dim for axis in removed)


def _reducible(x: Tensor) -> Tensor:
    """A type that every backend can reduce, and in which partial results lose nothing."""
    return widened(x) if x.is_floating_point() or x.is_complex() else x.long()


def _product(local: Tensor, axes: Sequence[int], across: Sequence[Ranks]) -> Tensor:
    last = list(range(local.ndim - len(axes), local.ndim))
    result = _reducible(local).movedim(list(axes), last).flatten(last[0]).prod(-1)
    for ranks in across:
        factors = tabulate(result.unsqueeze(-1), ranks, result.ndim, ranks.rank, ranks.size)
        result = factors.prod(-1)
    return result


def _extreme(local: Tensor, axes: Sequence[int], mode: Mode, across: Sequence[Ranks]) -> Tensor:
    best_of, op = (
        (torch.amax, dist.ReduceOp.MAX) if mode == "max" else (torch.amin, dist.ReduceOp.MIN)
    )
    if not across:
        return best_of(local, list(axes), keepdim=True)
    if all(local.shape[axis] for axis in axes):
        own = _reducible(best_of(local, list(axes), keepdim=True))
    else:  # an empty shard never wins, but stays in the graph to take part in the backward pass
        own = _reducible(local).sum(list(axes), keepdim=True)
        highest, lowest = (math.inf, -math.inf) if own.is_floating_point() else _INT64_RANGE
        own = own + (lowest if mode == "max" else highest)
    # Backends disagree about NaN, so it travels as a flag, with the sign that makes it win.
    flags = own.isnan().to(own.dtype) * (1 if mode == "max" else -1)
    message = torch.stack([own.detach(), flags])
    for ranks in across:
        message = ranks.combined(message, op)
    best = message[0].masked_fill(message[1] != 0, math.nan if own.is_floating_point() else 0)
    if not own.requires_grad:
        return best
    ties = total = (local == best).sum(list(axes), keepdim=True)
    for ranks in across:
        total = ranks.combined(total)
    return applied(BestOfRanks, own, best, ties.to(own.dtype) / total, tuple(across))


_INT64_RANGE = (2**63 - 1, -(2**63))


class BestOfRanks(AcrossRanks):
    """The best of the ranks' own extremes. Each gets its ``share`` of the gradient."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, best: Tensor, share: Tensor, across: tuple[Ranks, ...]
    ) -> Tensor:
        ctx.share, ctx.across = share, across
        return best.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        for ranks in ctx.across:
            grad = fork(grad, ranks)
        return grad * ctx.share, None, None, None


def _reduced_shape(shape: Sequence[int], axes: Sequence[int], keepdim: bool) -> tuple[int, ...]:
    if keepdim:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _checked_axes(x: Tensor, dims: int | Iterable[int] | None, mode: Mode) -> list[int]:
    if not isinstance(x, Tensor):
        raise InvalidArgument(f"reduce: x must be a tensor or a DTensor, not {type(x).__name__}.")
    if mode not in get_args(Mode):
        raise InvalidArgument(f"reduce: mode must be one of {get_args(Mode)}, not {mode!r}.")
    listed = range(x.ndim) if dims is None else list(dims) if isinstance(dims, Iterable) else [dims]
    limit = max(x.ndim, 1)  # as in PyTorch, a scalar accepts 0 and -1
    for dim in listed:
        if not is_integer(dim) or not -limit <= dim < limit:
            raise InvalidArgument(
                f"reduce: x has shape {list(x.shape)}, so each of dims must be an integer from "
                f"{-limit} to {limit - 1}, not {dim!r}."
            )
    axes = sorted(int(dim) % limit for dim in listed)
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"reduce: dims {list(listed)} name one axis twice. Give each once.")
    if mode == "mean" and not (x.is_floating_point() or x.is_complex()):
        raise InvalidArgument(f"reduce: a mean needs floating point, not {x.dtype}. Use x.float().")
    axes = axes if x.ndim else []
    if mode in ("max", "min") and (x.is_complex() or not all(x.shape[axis] for axis in axes)):
        raise InvalidArgument(
            f"reduce: {x.dtype} values of shape {list(x.shape)} have no {mode} over dims {axes}. "
            "Give real values, and axes that are not empty."
        )
    return axes

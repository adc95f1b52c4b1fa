"""Between a DTensor and its local tensor, with explicit shapes and derivatives of any order.

DTensor's own `from_local` stops being differentiable when its gradient arrives in another
placement, and infers the wrong shape for uneven shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from eachgrad import releases
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.parallel.collectives import AcrossRanks, applied
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Ranks


@dataclass(frozen=True)
class Spread:
    """How a DTensor of a given shape lies on its mesh."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: DTensor) -> "Spread":
        return cls(x.device_mesh, tuple(x.placements), tuple(x.shape))

    def own_part(self, x: Tensor) -> Tensor:
        """This rank's part of a DTensor in any placement, or a view of it in a whole tensor."""
        if isinstance(x, DTensor):
            return to_local(_placed(x, self.mesh, self.placements))
        for mesh_dim, placement in enumerate(self.placements):
            if isinstance(placement, Shard):
                ranks = Ranks(self.mesh, mesh_dim)
                start, stop = Partition.chunked(ranks, placement.dim, x.shape[placement.dim]).own
                x = x.narrow(placement.dim, start, stop - start)
        return x

    def stacked(self, count: int) -> "Spread":
        """For ``count`` such tensors, along a new first dimension."""
        placements = (Shard(p.dim + 1) if isinstance(p, Shard) else p for p in self.placements)
        return Spread(self.mesh, tuple(placements), (count, *self.shape))

    def wrap(self, local: Tensor) -> DTensor:
        """The DTensor around a local tensor, outside the autograd graph."""
        return DTensor.from_local(
            local.detach().contiguous(),
            self.mesh,
            self.placements,
            shape=torch.Size(self.shape),
            stride=torch.empty(self.shape, device="meta").stride(),
        )


def settled(x: DTensor, place: str) -> DTensor:
    """Finish any pending reduction, which leaves only `Shard` and `Replicate` placements."""
    placements = [Replicate() if p.is_partial() else p for p in x.placements]
    if any(type(placement) not in (Shard, Replicate) for placement in placements):
        raise InvalidArgument(
            f"{place}: the placements {x.placements} are not supported. "
            "Redistribute the tensor to Shard or Replicate first."
        )
    return _placed(x, x.device_mesh, placements)


def gathered(x: Tensor) -> Tensor:
    """All of ``x``, as a plain tensor."""
    if not isinstance(x, DTensor):
        return x
    return to_local(_placed(x, x.device_mesh, [Replicate()] * x.device_mesh.ndim))


def to_local(x: DTensor) -> Tensor:
    """The local tensor of a settled DTensor."""
    return applied(ToLocal, x)


def from_local(local: Tensor, spread: Spread) -> Tensor:
    return applied(FromLocal, local, spread)


def _placed(x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    if not isinstance(x, DTensor):  # a gradient that was given as a whole tensor
        x = from_local(x, Spread(mesh, (Replicate(),) * mesh.ndim, tuple(x.shape)))
    assert isinstance(x, DTensor)
    if tuple(x.placements) == tuple(placements):
        return x
    if x.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):  # NCCL has none of them.
        return x.long().redistribute(mesh, placements).to(x.dtype)  # type: ignore[attr-defined,no-any-return]
    return x.redistribute(mesh, placements)


def _check_order() -> None:
    if torch.is_grad_enabled() and not releases.dtensor_has_second_derivatives():
        raise EachgradError(
            f"A sharded model cannot take create_graph=True on torch {torch.__version__}, whose "
            "DTensor gives wrong second derivatives. Upgrade to torch 2.13 or later."
        )


class ToLocal(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.spread = Spread.of(x)
        local = x.to_local()
        # A redistribution returns before its messages arrive.
        return (local.wait() if hasattr(local, "wait") else local).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _check_order()
        return from_local(grad, ctx.spread)


class FromLocal(AcrossRanks):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spread: Spread) -> Tensor:
        ctx.spread = spread
        return spread.wrap(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _check_order()
        return to_local(_placed(grad, ctx.spread.mesh, ctx.spread.placements)), None

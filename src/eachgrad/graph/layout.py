"""Which sample owns each element of a tensor."""

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from eachgrad.graph.nodes import Shape

NOBODY = -1


@dataclass(frozen=True)
class Layout:
    """Element ``i``, counted in row-major order, lies in slice ``(i // block) % period``.

    That holds through any reshape. In a regular layout slice ``n`` is sample ``n``'s: a batch-first
    tensor has ``block = numel // N``, and a ``[T, N, D]`` one has ``block = D``. Otherwise
    ``owners`` names each slice's sample, or ``NOBODY`` where the gradient is zero.
    """

    block: int
    period: int
    owners: tuple[int, ...] | None = None

    @classmethod
    def along(cls, shape: Shape, dim: int, count: int, run: int = 1) -> "Layout":
        """The regular layout in which samples take turns along ``dim``, ``run`` indices each."""
        return cls(run * prod(shape[dim + 1 :]), count)

    def axis(self, shape: Shape) -> tuple[int, int] | None:
        """The one dimension that decides the owner, and how many indices in a row share one."""
        if self.period == 1:
            return None
        stride = 1
        for dim in reversed(range(len(shape))):
            if self.block % stride == 0 and stride * shape[dim] % (self.block * self.period) == 0:
                return dim, self.block // stride
            stride *= shape[dim]
        return None

    def moved(self, shape: Shape, dim: int, run: int) -> "Layout":
        """The same owners along ``dim`` of another shape."""
        return replace(self, block=run * prod(shape[dim + 1 :]))

    def owner_of(self, length: int, run: int, device: torch.device) -> Tensor:
        """The owner of each index of the axis."""
        slices = torch.arange(length, device=device) // run % self.period
        return slices if self.owners is None else torch.tensor(self.owners, device=device)[slices]

    def only(self, tensor: Tensor, sample: int) -> Tensor:
        """``tensor`` with zeros in place of the other samples' elements."""
        mine = self.owner_of(self.period, 1, tensor.device) == sample
        sliced = tensor.reshape(-1, self.period, self.block)
        return torch.where(mine[:, None], sliced, 0).reshape(tensor.shape)

    def has(self, sample: int) -> bool:
        return self.owners is None or sample in self.owners


def by_sample(tensor: Tensor, dim: int, owners: Tensor, count: int) -> Tensor:
    """``[count, *tensor.shape]``, with ``dim`` cut down to each sample's own indices.

    Samples that own fewer indices than others are padded with zeros.
    """
    member = owners == torch.arange(count, device=owners.device)[:, None]
    longest = max(int(member.sum(1).max()), 1)
    present, indices = member.to(torch.uint8).sort(dim=1, descending=True, stable=True)
    rows = tensor.movedim(dim, 0)[indices[:, :longest]]
    absent = (present[:, :longest] == 0).reshape(count, longest, *[1] * (tensor.dim() - 1))
    return rows.masked_fill_(absent, 0).movedim(1, dim + 1)

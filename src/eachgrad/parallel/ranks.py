"""The processes along one mesh dimension, and every message that passes between them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Spans = tuple[tuple[int, int], ...]  # [start, stop) ranges of indices, laid end to end
Holdings = tuple[Spans, ...]  # what each rank holds along one dimension

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# NCCL has no other types, such as int16, so those travel as bytes.
_SENDABLE = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


@dataclass(frozen=True)
class Ranks:
    """One dimension of a device mesh. Nothing here is differentiable."""

    mesh: DeviceMesh
    mesh_dim: int = 0
    device: torch.device | None = field(default=None, compare=False)  # this rank's model's

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    @property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(self.mesh_dim)

    @property
    def size(self) -> int:
        return self.mesh.size(self.mesh_dim)

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.mesh_dim)

    def device_for(self, x: Tensor | None = None) -> torch.device:
        """Where a message travels. A mesh knows only a type, which names the current device."""
        return self.device or (torch.device(self.mesh.device_type) if x is None else x.device)

    def combined(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Return a new tensor: the sum, or another reduction, of every rank's ``x``."""
        # int64 is the one integer type that every backend reduces.
        dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.int64
        total = x.detach().to(
            self.device_for(x), dtype, copy=True, memory_format=torch.contiguous_format
        )
        if self.size > 1 and total.numel():
            dist.all_reduce(total, op, self.group)
        return total.to(x.device, x.dtype)

    def copy_first(self, x: Tensor) -> None:
        """Overwrite ``x`` with the first rank's."""
        message = x.detach().to(self.device_for()).contiguous()
        dist.broadcast(_flat(message).view(torch.uint8), group=self.group, group_src=0)
        x.detach().copy_(message)

    def dissenters(self, facts: Sequence[int | Tensor]) -> list[list[int]]:
        """For each integer, the ranks where it differs from the first rank's, in one all-reduce."""
        table = torch.zeros(len(facts), self.size, dtype=torch.int64, device=self.device_for())
        for row, fact in enumerate(facts):
            table[row, self.rank] = fact
        rows = self.combined(table).tolist()
        return [[rank for rank, fact in enumerate(row) if fact != row[0]] for row in rows]

    def transfer(self, x: Tensor, dim: int, held: Holdings, wanted: Holdings) -> Tensor:
        """Return the slices ``wanted`` by this rank, each summed over the ranks that hold it.

        A slice that nobody holds is zero. Only ranks that share a slice exchange a message.
        """
        rank, group, device = self.rank, self.group, self.device_for(x)
        messages: list[tuple[Any, Tensor, int]] = []
        arrivals: list[tuple[tuple[int, int, int], Tensor]] = []
        for peer in (peer for peer in range(self.size) if peer != rank):
            if sent := list(_overlaps(held[rank], wanted[peer])):
                parcel = torch.cat([x.narrow(dim, start, length) for start, _, length in sent], dim)
                messages.append((dist.isend, parcel.to(device).contiguous(), peer))
            if received := list(_overlaps(held[peer], wanted[rank])):
                lengths = [length for _, _, length in received]
                parcel = x.new_empty(resized(x.shape, dim, sum(lengths)), device=device)
                messages.append((dist.irecv, parcel, peer))
                arrivals += zip(received, parcel.split(lengths, dim), strict=True)
        operations = [
            dist.P2POp(send_or_receive, _sendable(parcel), group=group, group_peer=peer)
            for send_or_receive, parcel, peer in messages
            if parcel.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []
        result = _own_slices(x, dim, held[rank], wanted[rank])
        for request in requests:
            request.wait()
        for (_, start, length), piece in arrivals:
            result.narrow(dim, start, length).add_(piece.to(x.device))
        return result


def digest(description: object) -> int:
    """An integer that tells apart values whose ``repr`` differs, the same in every process."""
    data = description if isinstance(description, bytes) else repr(description).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def checksum(x: Tensor) -> Tensor:
    """An integer that changes with a tensor's bytes, and with the order of its rows."""
    rows, words = len(x) if x.ndim and len(x) else 1, _WORDS.get(x.itemsize, torch.int64)
    data = _flat(x.detach().contiguous()).view(words)
    sums = data.view(rows, len(data) // rows).sum(1, dtype=words)  # a wider sum would copy x
    return (sums * torch.arange(1, 2 * rows, 2, device=x.device)).sum()


def _sendable(contiguous: Tensor) -> Tensor:
    return contiguous if contiguous.dtype in _SENDABLE else _flat(contiguous).view(torch.uint8)


def _flat(contiguous: Tensor) -> Tensor:
    """A single value can have any stride, and a change of dtype needs a stride of 1."""
    return contiguous.as_strided((contiguous.numel(),), (1,))


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _overlaps(held: Spans, wanted: Spans) -> Iterator[tuple[int, int, int]]:
    """Yield each common range as (position in held, position in wanted, length)."""
    target = 0
    for wanted_start, wanted_stop in wanted:
        source = 0
        for held_start, held_stop in held:
            start, stop = max(held_start, wanted_start), min(held_stop, wanted_stop)
            if start < stop:
                yield source + start - held_start, target + start - wanted_start, stop - start
            source += held_stop - held_start
        target += wanted_stop - wanted_start


def _own_slices(x: Tensor, dim: int, held: Spans, wanted: Spans) -> Tensor:
    """The part of a transfer that needs no message, in a new tensor with x's memory format."""
    size = sum(stop - start for start, stop in wanted)
    channels_last = x.ndim == 4 and not x.is_contiguous() and x.stride(1) == 1
    result = torch.empty(
        resized(x.shape, dim, size),
        dtype=x.dtype,
        device=x.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )
    overlaps = list(_overlaps(held, wanted))
    if len(overlaps) == 1:  # the usual case, which writes each value once
        source, target, length = overlaps[0]
        before, middle, after = result.split([target, length, size - target - length], dim)
        before.zero_()
        middle.copy_(x.narrow(dim, source, length))
        after.zero_()
        return result
    result.zero_()
    for source, target, length in overlaps:
        result.narrow(dim, target, length).add_(x.narrow(dim, source, length))
    return result

"""The host's noise: chunks that stay in the cache, each from its own part of a key stream."""

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu.jobs import run_each
from eachgrad.kernels.stock import noise as stock

_BLOCK = 64  # Columns come in multiples of what the widest kernel takes at once.
# Values per round. More would leave the cache; fewer would cost more in Python than they save.
_CHUNK = 1 << 19
_SMALL = 1 << 15

_local = threading.local()


class KeyStream(Protocol):
    """Secret random words, in parts that are each handed out once."""

    def take_parts(self, count: int) -> range: ...

    def fill_from_part(self, number: int, words: NDArray[np.uint32]) -> NDArray[np.uint32]: ...

    def words(self, count: int) -> NDArray[np.uint32]: ...


def words_needed(count: int) -> int:
    return 3 * _BLOCK * math.ceil(count / (2 * _BLOCK))


def add_noise(
    totals: Sequence[Tensor],
    keeps: Sequence[Tensor | None],
    stream: KeyStream,
    deviation: float,
    scale: float,
) -> None:
    """Each chunk has its own part of the stream, so the number of threads changes nothing."""
    chunks: list[tuple[Tensor, Tensor | None]] = []
    for total, keep in zip(totals, keeps, strict=True):
        masks = itertools.repeat(None) if keep is None else _chunks(keep)
        chunks += zip(_chunks(total), masks, strict=False)
    parts = stream.take_parts(len(chunks))
    sizes = [values.numel() for values, _ in chunks]
    order = sorted(range(len(chunks)), key=lambda number: -sizes[number])
    # Small chunks are mostly Python, so threads that shared them would queue for its lock.
    jobs = [[n for n in order if sizes[n] < _SMALL], *([n] for n in order if sizes[n] >= _SMALL)]

    def add_to_chunks(job: int) -> None:
        for number in jobs[job]:
            values, mask = chunks[number]
            words = stream.fill_from_part(parts[number], _buffer()[: words_needed(sizes[number])])
            add_gaussian(values, words, deviation, scale, mask)

    run_each(add_to_chunks, len(jobs), threaded=sum(sizes) > _CHUNK and cpu.suits(*totals))


def add_gaussian(
    values: Tensor, words: NDArray[np.uint32], deviation: float, scale: float, keep: Tensor | None
) -> None:
    """`stock.release`, with three rows of words. Column i serves values i and i + columns."""
    flags_fit = keep is None or (
        keep.shape == values.shape and keep.dtype == torch.bool and keep.is_contiguous()
    )
    if not (flags_fit and values.is_contiguous() and len(words) == words_needed(values.numel())):
        raise ValueError("The values, their random words and their mask do not match.")
    rows = torch.from_numpy(words.view(np.int32).reshape(3, -1))
    if not cpu.suits(values):
        stock.release(values, stock.gaussian(rows, values.dtype).view(-1), deviation, scale, keep)
        return
    from eachgrad.kernels.cpu.noise_kernel import add_noise

    numbers = float(deviation), stock.rounder_for(deviation, values.dtype), float(scale)
    add_noise(1, values, rows, keep, values.numel(), len(words) // 3, *numbers)


def _chunks(tensor: Tensor) -> Iterable[Tensor]:
    flat = tensor.view(-1)
    return flat.split(_CHUNK) if flat.numel() > _CHUNK else [flat]


def _buffer() -> NDArray[np.uint32]:
    """This thread's room for random words. A fresh one would cost more in page faults."""
    if not hasattr(_local, "words"):
        _local.words = np.empty(words_needed(_CHUNK), np.uint32)
    words: NDArray[np.uint32] = _local.words
    return words

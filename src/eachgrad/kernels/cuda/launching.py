"""Starting a kernel, and sizing its work."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS_PER_PROCESSOR = 4
_H100_PROCESSORS = 132
VECTOR = 8  # Values in the widest load of 16-bit floats.


class Table(NamedTuple):
    """Many tensors for one launch: a row of integers for each, in which a tensor is its address.

    Each row begins with the number of its first block, which is the work of one program.
    """

    rows: Sequence[Sequence[int | Tensor | None]]

    def sizes_only(self) -> "Table":
        """For a kernel that reads none of the tensors."""
        return Table([[cell if isinstance(cell, int) else 0 for cell in row] for row in self.rows])

    def on(self, device: torch.device) -> Tensor:
        cells = chain.from_iterable(self.rows)
        words = [cell.data_ptr() if isinstance(cell, Tensor) else cell or 0 for cell in cells]
        return uploaded(words, device)


def uploaded(words: Sequence[int], device: torch.device) -> Tensor:
    """From pinned memory, the copy is queued like a kernel, and nothing waits."""
    host = torch.tensor(words, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


@triton.jit
def find_row(table: tl.tensor, rows: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The address of the row of a `Table` that `block` falls to, and its number within that row."""
    low, high = rows * 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * WIDTH) <= block
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return table + low * WIDTH, block - tl.load(table + low * WIDTH)


@triton.jit
def pointer(cell: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    address = tl.load(cell).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(address, 16) if ALIGNED else address


def is_aligned(tensors: Iterable[Tensor | None], *lengths: int) -> bool:
    """Whether whole vectors can be loaded. If a kernel cannot see that, it loads single values."""
    starts = (tensor.data_ptr() for tensor in tensors if tensor is not None)
    return not any(start % 16 for start in starts) and not any(n % VECTOR for n in lengths)


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **more: Any) -> None:
    """Run `programs` copies of `kernel`. Meta tensors have no values to run it on."""
    given = [value.on(device) if isinstance(value, Table) else value for value in arguments]
    if device.type != "meta":
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[(programs,)](*given, **more)


def block(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within limits. A product's sides are at least 16."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def splits(programs: int, length: int, shortest: int, device: torch.device) -> int:
    """Into how many runs to cut each program's loop of `length` turns, to fill the device."""
    wanted = _PROGRAMS_PER_PROCESSOR * _processors(device) // programs
    runs = max(1, min(wanted, length // shortest))
    return math.ceil(length / math.ceil(length / runs))  # So that none is empty.


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _H100_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)

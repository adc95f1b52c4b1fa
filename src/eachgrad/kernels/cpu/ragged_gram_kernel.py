"""The Gram kernel for samples that own different numbers of rows, which may lie anywhere."""

from typing import Any

from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, routine
from eachgrad.kernels.cpu.gram_kernel import gram_sums
from eachgrad.kernels.cpu.gram_sizes import Factor

_one_samples_sums = routine(gram_sums._function)


@routine
def _rows(data: Any, width: int, rows: Any, count: int, copy: Any) -> Any:
    """The ascending `rows` of `data`, one after another: where they lie, or else in `copy`."""
    v.keep_small(data)
    if rows[count - 1] - rows[0] == count - 1:
        return v.shifted(data, rows[0] * width)
    for k in range(count):
        source, target = v.shifted(data, rows[k] * width), v.shifted(copy, k * width)
        for i in range(0, width, v.lanes(data)):
            v.store(target, i, v.load_part(source, i, width - i))
    return copy


@Kernel
def ragged_gram_sums(
    part: int,
    parts: int,
    left: Any,
    right: Any,
    order: Any,
    spans: Any,
    sums: Any,
    scratch: Any,
    widths: tuple[int, int],
    sizes: tuple[int, int, int],
) -> None:
    """Fill sums[samples, 4]. Sample n has spans[n, 1] rows, listed from order[spans[n, 0]] on.

    Each part's scratch holds a copy of either factor, and then what `gram_sums` needs.
    """
    v.keep_small(left)
    (samples, copy, own), (rows, columns) = sizes, widths
    copies = v.shifted(scratch, part * own)
    for n in range(part, samples, parts):  # In turns, since their sizes differ.
        listed, count = v.shifted(order, spans[2 * n]), spans[2 * n + 1]
        a = _rows(left, rows, listed, count, copies)
        b = _rows(right, columns, listed, count, v.shifted(copies, copy))
        factors = Factor(count, rows, 0, rows, 1), Factor(count, columns, 0, columns, 1)
        work, found = v.shifted(copies, 2 * copy), v.shifted(sums, 4 * n)
        _one_samples_sums(0, 1, a, b, order, found, work, factors[0], factors[1], (1, 0, 0))

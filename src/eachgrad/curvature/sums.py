"""What the columns of a square root add up to. Each takes one column's gradients at a time."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import Tensor
from tqdm import tqdm

from eachgrad.curvature.jacobian import Pieces
from eachgrad.curvature.memory import zeros_for

Item = TypeVar("Item")


def shown(items: Iterable[Item], total: int, title: str, progress: bool) -> Iterable[Item]:
    return tqdm(items, title, total, unit="pass") if progress else items


class Squares:
    """The diagonal: squared gradients, for each sample or summed over them."""

    def __init__(self, parameters: Mapping[str, Tensor], count: int, per_sample: bool) -> None:
        self._per_sample = per_sample
        leading = [count] if per_sample else []
        self.totals = zeros_for(parameters, *leading, what="The diagonal")

    def add(self, pieces: Pieces, sign: int = 1) -> None:
        for name, samples, form in pieces:
            if not self._per_sample:
                self.totals[name].add_(form.sum_of_squares(), alpha=sign)
                continue
            for run, grads in form.dense_chunks():
                self.totals[name][samples][run].addcmul_(grads, grads, value=sign)


def stacked(
    parameters: Mapping[str, Tensor], columns: Iterable[Pieces], total: int, count: int
) -> dict[str, Tensor]:
    """The square root itself: ``{name: [total, count, *shape]}``."""
    what = f"The square root, with {total:,} columns for each of {count:,} samples,"
    roots = zeros_for(parameters, total, count, what=what, remedy="Sample a few with mc_samples.")
    for column, pieces in enumerate(columns):
        for name, samples, form in pieces:
            for run, grads in form.dense_chunks():
                roots[name][column, samples][run] = grads
    return roots

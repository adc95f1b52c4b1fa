"""What the columns of a square root add up to. Each takes one pass's gradients at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor
from tqdm import tqdm

from eachgrad.curvature.jacobian import Pieces
from eachgrad.curvature.memory import zeros_for

Item = TypeVar("Item")


def shown(items: Iterable[Item], total: int, title: str, progress: bool) -> Iterable[Item]:
    return tqdm(items, title, total, unit="pass") if progress else items


def counted(passes: Iterable[tuple[int, Pieces]], total: int) -> Iterator[tuple[int, Pieces]]:
    with tqdm(desc="GGN", total=total, unit="column") as bar:
        for columns, pieces in passes:
            yield columns, pieces
            bar.update(columns)


class Squares:
    """The diagonal: squared gradients, for each sample or summed over them."""

    def __init__(self, parameters: Mapping[str, Tensor], count: int, per_sample: bool) -> None:
        self._per_sample = per_sample
        leading = [count] if per_sample else []
        self.totals = zeros_for(parameters, *leading, what="The diagonal")

    def add(self, pieces: Pieces, sign: int = 1) -> None:
        for name, samples, stack in pieces:
            total, squares = self.totals[name], stack.squares()
            if squares is not None and self._per_sample:
                for run, values in squares.dense_chunks():
                    total[samples][run].add_(values, alpha=sign)
            elif squares is not None:
                total.add_(squares.weighted_sum(None), alpha=sign)
            elif self._per_sample:
                for _, run, grads in stack.dense_chunks():
                    for column in grads:
                        total[samples][run].addcmul_(column, column, value=sign)
            else:
                for form in stack.folded():
                    total.add_(form.sum_of_squares(), alpha=sign)


def stacked(
    parameters: Mapping[str, Tensor], passes: Iterable[tuple[int, Pieces]], total: int, count: int
) -> dict[str, Tensor]:
    """The square root itself: ``{name: [total, count, *shape]}``."""
    what = f"The square root, with {total:,} columns for each of {count:,} samples,"
    roots = zeros_for(parameters, total, count, what=what, remedy="Sample a few with mc_samples.")
    done = 0
    for taken, pieces in passes:
        for name, samples, stack in pieces:
            for columns, run, grads in stack.dense_chunks():
                roots[name][done:][columns, samples][:, run] = grads
        done += taken
    return roots

"""The cotangents whose gradients make a square root of the Gauss-Newton matrix."""

from collections.abc import Iterator
from functools import cache, reduce
from itertools import chain, product

import torch
from torch import Tensor

from eachgrad.arguments import count
from eachgrad.curvature.point import Point
from eachgrad.curvature.roots import Root
from eachgrad.errors import InvalidArgument
from eachgrad.forms.base import chunks

_DRAWS_PER_COLUMN = 2  # From this many on, their second moment is all but never singular.
_MOST_VALUES = 2**26  # In those moments, for all samples.


@cache
def _signs_of_bytes() -> Tensor:
    """[256, 8]"""
    return torch.tensor(list(product((-1.0, 1.0), repeat=8)), device="cpu")


class Signs:
    """Random signs that can be drawn again. They take one seed from ``generator``."""

    def __init__(self, generator: torch.Generator | None) -> None:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise InvalidArgument(
                f"generator is {generator!r}. Pass torch.Generator().manual_seed(seed), or None."
            )
        device = "cpu" if generator is None else generator.device
        self._seed = int(torch.randint(2**62, (), generator=generator, device=device))

    def draws(self, like: Tensor, count: int) -> Iterator[Tensor]:
        """``count`` tensors like ``like``, stacked a few at a time."""
        generator = torch.Generator(like.device).manual_seed(self._seed)
        signs_of_bytes = _signs_of_bytes().to(like)
        for run in chunks(count, like.numel(), like.device):
            size = (run.stop - run.start) * like.numel()
            words = like.new_empty(-(-size // 64), dtype=torch.int64)
            words.random_(-(2**63), None, generator=generator)  # Each bit is a sign.
            signs = signs_of_bytes.index_select(0, words.view(torch.uint8).int())
            yield signs.view(-1)[:size].view(-1, *like.shape)


class Columns:
    """The columns of ``root``, or ``mc_samples`` random mixtures of them, shaped as the outputs.

    They come in stacks of a few, with one more dimension in front.
    Random signs have the mean of the usual sampled labels, and no heavy tail from rare classes.
    """

    def __init__(
        self, root: Root, point: Point, mc_samples: int | None, generator: torch.Generator | None
    ) -> None:
        self._root, self._point = root, point
        self._slim = root.slim()
        self.like = root.sizes()
        self._count = 0 if mc_samples is None else count("mc_samples", mc_samples)
        self._signs = Signs(generator) if self._count else None

    def every(self) -> tuple[int, Iterator[Tensor]]:
        """How many there are, and the columns in their documented order."""
        if self._signs is not None:
            draws = self._signs.draws(self.like, self._count)
            return self._count, (self._slim.times(signs) * self._count**-0.5 for signs in draws)
        return self._point.width, self._picked(self._root, list(range(self._point.width)))

    def fewest(self) -> tuple[int, Iterator[Tensor]]:
        """The same for another root of the matrix, which may have fewer columns."""
        if self._signs is not None and not self._is_oversampled:
            return self.every()
        used = self._point.rows(self._slim.sizes() != 0).any(0).nonzero().flatten().tolist() or [0]
        if self._signs is None:
            return len(used), self._picked(self._slim, used)
        # A sample's estimate depends on its signs z only through Σ z zᵀ, so a root of that will do.
        stacks = self._signs.draws(self.like, self._count)
        rows = (self._point.rows_of_each(stack).transpose(0, 1) for stack in stacks)
        moments = reduce(Tensor.add_, (signs.mT @ signs for signs in rows))
        factors, failures = torch.linalg.cholesky_ex(moments[:, used][:, :, used] / self._count)
        return self.every() if failures.any() else (len(used), self._mixed(factors, used))

    @property
    def _is_oversampled(self) -> bool:
        width = self._point.width
        return (
            self._count >= _DRAWS_PER_COLUMN * width and width * self.like.numel() <= _MOST_VALUES
        )

    def outer_times(self, vector: Tensor) -> Tensor:
        """``Σ column ⟨column, vector⟩``, sample by sample."""
        vector = vector.reshape(self.like.shape).to(self.like)
        if self._signs is None:
            return self._root.hessian_times(vector)
        rows = self._point.rows(vector)
        total = torch.zeros_like(rows)
        for column in map(self._point.rows, chain.from_iterable(self.every()[1])):
            total.addcmul_(column, (column * rows).sum(1, keepdim=True))
        return self._point.from_rows(total)

    def _mixed(self, factors: Tensor, used: list[int]) -> Iterator[Tensor]:
        for run in chunks(len(used), self.like.numel(), self.like.device):
            rows = factors.new_zeros(run.stop - run.start, self._point.count, self._point.width)
            rows[:, :, used] = factors[:, :, run].movedim(2, 0)
            yield self._slim.times(self._point.from_rows_of_each(rows).view(-1, *self.like.shape))

    def _picked(self, root: Root, indices: list[int]) -> Iterator[Tensor]:
        for run in chunks(len(indices), self.like.numel(), self.like.device):
            units = torch.stack([self._point.unit(index, self.like) for index in indices[run]])
            yield root.times(units.view(-1, *self.like.shape))

"""The cotangents whose gradients make a square root of the Gauss-Newton matrix."""

from collections.abc import Iterator
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from eachgrad.curvature.point import Point
from eachgrad.curvature.roots import Root
from eachgrad.errors import InvalidArgument
from eachgrad.forms.base import chunks


def check_count(name: str, count: Any, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise InvalidArgument(f"{name} is {count!r}. Give a whole number, {least} or more.")
    return int(count)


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
        for run in chunks(count, like.numel()):
            stack = like.new_empty(run.stop - run.start, *like.shape)
            yield stack.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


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
        self._count = 0 if mc_samples is None else check_count("mc_samples", mc_samples)
        self._signs = Signs(generator) if self._count else None

    def every(self) -> tuple[int, Iterator[Tensor]]:
        """How many there are, and the columns in their documented order."""
        if self._signs is not None:
            draws = self._signs.draws(self.like, self._count)
            return self._count, (self._slim.times(signs) * self._count**-0.5 for signs in draws)
        return self._point.width, self._picked(self._root, list(range(self._point.width)))

    def fewest(self) -> tuple[int, Iterator[Tensor]]:
        """The same for another root of the matrix, without the columns that are zero."""
        if self._signs is not None:
            return self.every()
        used = self._point.rows(self._slim.sizes() != 0).any(0).nonzero().flatten().tolist() or [0]
        return len(used), self._picked(self._slim, used)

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

    def _picked(self, root: Root, indices: list[int]) -> Iterator[Tensor]:
        for run in chunks(len(indices), self.like.numel()):
            units = torch.stack([self._point.unit(index, self.like) for index in indices[run]])
            yield root.times(units.view(-1, *self.like.shape))

"""A parameter that is broadcast over the batch: biases, scales, class tokens, PReLU's slopes."""

import torch
from torch import Tensor

from eachgrad.forms import Dense, Form
from eachgrad.graph import nodes
from eachgrad.precision import wide_dtype
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def is_broadcast(site: Site) -> bool:
    """Whether the input lacks the samples' dimension, or has length one there."""
    if site.dim is None:
        return True
    dim = site.dim - len(site.output_shape) + len(site.shape)
    return dim < 0 or site.shape[dim] == 1


def outside_the_features(site: Site) -> bool:
    """Whether the samples lie before the dimensions that the weight gives to the output."""
    return site.along(*range(len(site.output_shape) - len(site.shape) + 1))


def summed(site: Site, terms: Tensor) -> Dense:
    """Each sample's sum of ``terms``, of the output's shape, over the broadcast dimensions."""
    rows, shape = site.by_sample(terms), site.shape
    padded = (1,) * (terms.dim() - len(shape)) + shape
    dims = [1 + dim for dim, size in enumerate(padded) if size != rows.shape[1 + dim]]
    return Dense(_wide_sum(rows, dims).reshape((site.count, *shape)))


def over_channels(site: Site, terms: Tensor) -> Dense:
    """Each sample's sum of ``terms``, of shape [batch, channels, *size], for each channel."""
    rows = site.by_sample(terms)
    dims = [dim for dim in range(1, rows.dim()) if dim != 2 and rows.shape[dim] != 1]
    return Dense(_wide_sum(rows, dims).reshape(site.count, rows.shape[2]))


def _wide_sum(terms: Tensor, dims: list[int]) -> Tensor:
    return terms.sum(dims, dtype=wide_dtype(terms.dtype)) if dims else terms


def times(form: Form, factor: float) -> Form:
    return form if factor == 1 else form.scaled(factor)


@rule("ExpandBackward0", 0, when=is_broadcast)
@rule("AddBackward0", 0, when=is_broadcast)
@rule("SubBackward0", 0, when=is_broadcast)
@rule("AddcmulBackward0", 0, when=is_broadcast)
def term(site: Site) -> Form:
    return summed(site, site.narrow_grad)


@rule("AddBackward0", 1, when=is_broadcast, reads=["alpha"])
@rule("SubBackward0", 1, when=is_broadcast, reads=["alpha"])
def second_term(site: Site) -> Form:
    sign = 1 if nodes.operation(site.node) == "Add" else -1
    return times(summed(site, site.narrow_grad), sign * site.saved("alpha"))


@rule("MulBackward0", 0, when=is_broadcast, reads=["other"])
@rule("MulBackward0", 1, when=is_broadcast, reads=["self"])
def factor(site: Site) -> Form:
    return summed(site, site.grad * site.narrow("self" if site.slot else "other"))


@rule("AddcmulBackward0", 1, when=is_broadcast, reads=["tensor2", "value"])
@rule("AddcmulBackward0", 2, when=is_broadcast, reads=["tensor1", "value"])
def added_factor(site: Site) -> Form:
    other = site.saved("tensor2" if site.slot == 1 else "tensor1")
    return times(summed(site, site.grad * other), site.saved("value"))


@rule("DivBackward0", 0, when=is_broadcast, reads=["other"])
def dividend(site: Site) -> Form:
    return summed(site, site.grad / site.saved("other"))


@rule("DivBackward0", 1, when=is_broadcast, reads=["self", "other"])
def divisor(site: Site) -> Form:
    other = site.saved("other")
    return Dense(-summed(site, site.grad * site.saved("self")).grads / other / other)


@rule("PreluKernelBackward0", 1, when=is_broadcast, reads=["self"])
def prelu_slope(site: Site) -> Form:
    x = site.saved("self")
    return summed(site, torch.where(x > 0, 0, x * site.grad))


def _tile_shape(site: Site) -> tuple[int, ...]:
    return (1,) * (len(site.output_shape) - len(site.shape)) + site.shape


def _owns_whole_tiles(site: Site) -> bool:
    return site._axis is None or site._axis[1] % _tile_shape(site)[site._axis[0]] == 0


@rule("RepeatBackward0", 0, when=_owns_whole_tiles)
def repeated(site: Site) -> Form:
    rows = site.by_sample(site.grad)
    sizes = zip(rows.shape[1:], _tile_shape(site), strict=True)
    tiles = rows.reshape(site.count, *(n for size, tile in sizes for n in (size // tile, tile)))
    return Dense(tiles.sum(tuple(range(1, tiles.dim(), 2))).reshape((site.count, *site.shape)))

"""Look-ups in a table: Embedding, EmbeddingBag and indexing."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from eachgrad.forms import Form, Reshape, Rows, move
from eachgrad.graph.families.segments import bag_sizes
from eachgrad.graph.layout import NOBODY, agree
from eachgrad.kernels.indices import sent
from eachgrad.rules.broadcast import outside_the_features
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site

_SUM, _MEAN, _MAX = range(3)  # EmbeddingBag's modes.


def _rows(site: Site, indices: Tensor) -> Rows:
    """For an output that is ``table[indices]``."""
    ids = site.by_sample(indices.long()).reshape(site.count, -1)
    values = site.by_sample(site.narrow_grad).reshape(site.count, -1, prod(site.shape[1:]))
    return Rows(ids, values, site.shape[0])


def _can_count(site: Site) -> bool:
    """A look-up that nobody's loss uses still counts in its record, which may not be known."""
    owners = site._piece_owners
    if site.saved("scale_grad_by_freq") and owners is not None and NOBODY in owners:
        is_batch = len(owners) == site._samples and agree(owners, np.arange(len(owners)))
        return is_batch and outside_the_features(site)
    return outside_the_features(site)


@rule(
    "EmbeddingBackward0",
    0,
    when=_can_count,
    reads=["indices", "padding_idx", "scale_grad_by_freq"],
)
def embedding(site: Site) -> Form:
    rows = _rows(site, site.saved("indices"))
    values = rows.values
    if site.saved("padding_idx") >= 0:
        values = values.masked_fill((rows.indices == site.saved("padding_idx"))[..., None], 0)
    if site.saved("scale_grad_by_freq"):
        values = values / _counts_in_record(site, rows)[..., None].to(rows.dtype)
    return Rows(rows.indices, values, rows.rows)


def _counts_in_record(site: Site, rows: Rows) -> Tensor:
    """How often its sample makes each look-up. Autograd would count over the whole batch."""
    pieces = np.arange(site.count) if site._piece_owners is None else site._piece_owners
    keys = sent(pieces, rows.device)[:, None] * rows.rows + rows.indices
    ordered = keys.flatten().sort().values
    return torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)


def _one_integer_index(site: Site) -> bool:
    first, *others = site.saved("indices")
    is_integer = first is not None and first.dtype in (torch.int32, torch.int64)
    return is_integer and all(index is None for index in others) and outside_the_features(site)


@rule("IndexBackward0", 0, when=_one_integer_index, reads=["indices"])
def indexed_table(site: Site) -> Form:
    return move(_rows(site, site.saved("indices")[0] % site.shape[0]), Reshape(site.shape))


def _selects_rows(site: Site) -> bool:
    return len(site.shape) > 0 and site.saved("dim") % len(site.shape) == 0 and site.along(0)


@rule("IndexSelectBackward0", 0, when=_selects_rows, reads=["dim", "index"])
def selected_rows(site: Site) -> Form:
    return move(_rows(site, site.saved("index").view(-1)), Reshape(site.shape))


def _unscaled_bags(site: Site) -> bool:
    return site.along(0) and not site.saved("scale_grad_by_freq")


_BAG = ["indices", "offsets", "mode", "padding_idx", "per_sample_weights", "result3"]


@rule("EmbeddingBagBackward0", 0, when=_unscaled_bags, reads=[*_BAG, "scale_grad_by_freq"])
def embedding_bag(site: Site) -> Form:
    grad, weights, rows = site.grad, site.saved("per_sample_weights"), site.shape[0]
    indices = site.saved("indices").long()
    lengths = bag_sizes(site.saved("offsets"), len(grad), len(indices))
    counted: slice | Tensor = slice(lengths.sum())
    if site.saved("padding_idx") >= 0:
        (places,) = (indices[counted] != site.saved("padding_idx")).cpu().numpy().nonzero()
        lengths = np.diff(places.searchsorted(lengths.cumsum()), prepend=0)
        counted = sent(places, grad.device)
    indices = indices[counted]
    sizes = sent(lengths, grad.device)[:, None]
    if site.saved("mode") == _MAX:
        return _maximum_of_bags(site, grad.masked_fill(sizes == 0, 0))
    grad = grad / sizes.clamp(min=1) if site.saved("mode") == _MEAN else grad
    if weights is None and lengths.min() == lengths.max() > 0:  # Then no value need be copied.
        values = grad[:, None].expand(-1, lengths[0], -1)
        return site._pooled(Rows(indices.reshape(len(grad), -1), values, rows), site._owners(0))
    values = grad.repeat_interleave(sizes[:, 0], 0, output_size=len(indices))
    values = values if weights is None else values.mul_(weights[counted, None])
    terms = Rows(indices[:, None], values[:, None], rows)
    return site._pooled(terms, site._owners(0).repeat(lengths))


def _maximum_of_bags(site: Site, grad: Tensor) -> Form:
    """Each column has its own winning row, so look up single elements of the flattened table."""
    rows, columns = site.shape
    winners = site.saved("result3")[: len(grad)].long().clamp(0, rows - 1)
    elements = winners * columns + torch.arange(columns, device=grad.device)
    ids, values = (site.by_sample(part).reshape(site.count, -1) for part in (elements, grad))
    return move(Rows(ids, values[..., None], rows * columns), Reshape(site.shape))

"""A weighted sum of per-sample gradients, a few parameters at a time."""

import copy
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from eachgrad.gradients import PerSampleGradients


def last_sums(
    grads: PerSampleGradients, weights: Tensor | Mapping[str, Tensor], groups: Iterable[list[str]]
) -> Iterator[dict[str, Tensor]]:
    """Yield ``grads._last_sum(weights)`` for each group of names. This uses up ``grads``."""
    source = grads._source
    with source.reading():
        source._versions = []  # It would keep every activation until the end.
    done: dict[str, Tensor] = {}  # A region gives all its parameters at once.
    for group in groups:
        names = dict.fromkeys(name for name in group if name not in done)
        regions = [r for r in source.regions if not names.keys().isdisjoint(r.targets)]
        names |= dict.fromkeys(name for region in regions for name in region.targets)
        part = copy.copy(grads)
        own = part._source = copy.copy(source)
        own.parameters, own.regions = {name: source.parameters[name] for name in names}, regions
        own.forms = {name: source.forms.pop(name) for name in names if name in source.forms}
        given = {name: weights[name] for name in names} if isinstance(weights, Mapping) else weights
        done |= part._last_sum(given)
        yield {name: done.pop(name) for name in group}
    source.is_spent = True

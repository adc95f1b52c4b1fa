"""``linear`` as one node, which MPS keeps. Other devices break it up into matrix products."""

from math import prod

from eachgrad.forms import Form, Outer, Reshape, move
from eachgrad.rules.broadcast import is_broadcast, outside_the_features, summed
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


@rule("LinearBackward0", 1, when=outside_the_features, reads=["input"])
def weight(site: Site) -> Form:
    inputs = site.by_sample(site.narrow("input")).reshape(site.count, -1, site.shape[-1])
    grads = site.by_sample(site.narrow_grad).reshape(site.count, -1, prod(site.shape[:-1]))
    return move(Outer(grads, inputs, gradient=0), Reshape(site.shape))


@rule("LinearBackward0", 2, when=lambda site: len(site.shape) <= 1 and is_broadcast(site))
def bias(site: Site) -> Form:
    return summed(site, site.grad)

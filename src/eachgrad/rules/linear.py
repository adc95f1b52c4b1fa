"""Matrix products, in each form that linear layers, ``matmul`` and ``einsum`` leave in a graph."""

from collections.abc import Callable

from eachgrad.forms import Form, Outer, Reshape, move
from eachgrad.rules.broadcast import is_broadcast, summed, times
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def _outer(site: Site, form: Outer, scaled: bool) -> Form:
    """Drop a lone group, so that an ``einsum`` is the same form as a linear layer."""
    if form.left.dim() == 4 and form.left.shape[1] == 1:
        form = Outer(form.left[:, 0], form.right[:, 0], form.gradient)
    return move(times(form, site.saved("alpha") if scaled else 1), Reshape(site.shape))


def _from_the_end(offset: int) -> Callable[[Site], bool]:
    return lambda site: site.along(len(site.output_shape) - offset)


def _register_product(node: str, first: str, second: str, adds: bool) -> None:
    """The node computes ``alpha * first @ second``, and ``adds`` ``beta`` times its first input."""
    extra = ["alpha"] * adds

    @rule(node, adds + 1, when=_from_the_end(2), reads=[first, *extra])
    def second_factor(site: Site) -> Form:
        inputs, grads = site.by_sample(site.narrow(first)), site.by_sample(site.narrow_grad)
        return _outer(site, Outer(inputs, grads, gradient=1), adds)

    @rule(node, adds + 0, when=_from_the_end(1), reads=[second, *extra])
    def first_factor(site: Site) -> Form:
        inputs, grads = site.by_sample(site.narrow(second)), site.by_sample(site.narrow_grad)
        return _outer(site, Outer(grads.mT, inputs.mT, gradient=0), adds)


_register_product("MmBackward0", "self", "mat2", adds=False)
_register_product("BmmBackward0", "self", "mat2", adds=False)
_register_product("AddmmBackward0", "mat1", "mat2", adds=True)
_register_product("BaddbmmBackward0", "batch1", "batch2", adds=True)


@rule("AddmmBackward0", 0, when=is_broadcast, reads=["beta"])
@rule("BaddbmmBackward0", 0, when=is_broadcast, reads=["beta"])
@rule("AddmvBackward0", 0, when=is_broadcast, reads=["beta"])
def bias(site: Site) -> Form:
    return times(summed(site, site.narrow_grad), site.saved("beta"))


@rule("MvBackward0", 1, reads=["self"])
@rule("AddmvBackward0", 2, reads=["mat", "alpha"])
def vector(site: Site) -> Form:
    adds = site.slot == 2
    matrix = site.by_sample(site.narrow("mat" if adds else "self"))
    grads = site.by_sample(site.narrow_grad)[..., None]
    return _outer(site, Outer(grads, matrix, gradient=0), adds)

"""Products with a Jacobian."""

import torch
from torch import Tensor

from eachgrad.compat.backpack.hessianfree.lop import L_op, OneOrMore, as_tuple, vector_product

__all__ = ["R_op", "jacobian_vector_product"]


def R_op(
    ys: OneOrMore, xs: OneOrMore, vs: OneOrMore, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Return ``J vs`` for the Jacobian of ``ys`` by ``xs``: one tensor for each of ``ys``."""
    outputs = as_tuple(ys)
    dummies = [torch.zeros_like(y, requires_grad=True) for y in outputs]
    transposed = vector_product(outputs, xs, dummies, retain_graph, detach=False, linear=detach)
    return L_op(transposed, dummies, vs, detach=detach)


def jacobian_vector_product(
    f: OneOrMore, x: OneOrMore, v: OneOrMore, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    return R_op(f, x, v, retain_graph, detach)

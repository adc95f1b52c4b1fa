"""Products with a Hessian."""

import torch
from torch import Tensor

from eachgrad.compat.backpack.hessianfree.lop import L_op, OneOrMore, as_tuple

__all__ = ["hessian_vector_product"]


def hessian_vector_product(
    f: Tensor,
    params: OneOrMore,
    v: OneOrMore,
    grad_params: OneOrMore | None = None,
    detach: bool = True,
) -> tuple[Tensor, ...]:
    """Return ``H v`` for the scalar ``f``. ``grad_params`` may give its gradient, with a graph."""
    params = as_tuple(params)
    if grad_params is None:
        grad_params = L_op(f, params, torch.ones_like(f), detach=False)
    return L_op(grad_params, params, v, detach=detach)  # The Hessian is its own transpose.

"""Products with a Gauss-Newton matrix."""

from torch import Tensor, nn

from eachgrad.compat.backpack.hessianfree.hvp import hessian_vector_product
from eachgrad.compat.backpack.hessianfree.lop import L_op, OneOrMore, as_tuple
from eachgrad.compat.backpack.hessianfree.rop import R_op

__all__ = ["ggn_vector_product", "ggn_vector_product_from_plist"]


def ggn_vector_product(
    loss: Tensor, output: Tensor, model: nn.Module, v: OneOrMore
) -> tuple[Tensor, ...]:
    """Return ``Jᵀ H J v``, with one tensor in ``v`` for each trainable parameter."""
    trainable = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return ggn_vector_product_from_plist(loss, output, trainable, v)


def ggn_vector_product_from_plist(
    loss: Tensor, output: Tensor, plist: OneOrMore, v: OneOrMore
) -> tuple[Tensor, ...]:
    """The same for the parameters in ``plist``."""
    plist = as_tuple(plist)
    return L_op(output, plist, hessian_vector_product(loss, output, R_op(output, plist, v)))

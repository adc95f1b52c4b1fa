"""Matrix products in a compiled step, by the fastest kernel."""

import torch
from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu import matmul as host
from eachgrad.kernels.operators import operator


def may_tune(result: Tensor) -> bool:
    """Whether `product` could give this sooner than torch's compiler would."""
    return cpu.serves(result.device, result.dtype) and host.is_faster()


@operator("product", lambda first, second, _: first.new_empty(first.shape[0], second.shape[1]))
def product(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """first @ second + bias, for two matrices and a row. No flag rounds it to TF32."""
    (rows, depth), columns = first.shape, second.shape[1]
    if host.pays(rows, depth, columns) and cpu.serves(first.device, first.dtype):
        return host.product(first, second, bias, None)
    return first @ second if bias is None else torch.addmm(bias, first, second)

"""Max pooling's gradient in a compiled step, where torch's compiler would scatter by indices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.kernels import cpu
from eachgrad.kernels.cpu import pages
from eachgrad.kernels.cpu.threads import parts_for
from eachgrad.kernels.operators import operator


def may_tune(
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> bool:
    """Whether the pooling halves every side of x, and `input_grads` serves it."""
    halves = {*window, *stride} == {2} and {*padding} == {0} and {*dilation} == {1}
    is_even = x.numel() > 0 and not any(size % 2 for size in x.shape[2:])
    return halves and is_even and x.is_contiguous() and cpu.serves(x.device, x.dtype)


@operator("pooling_grads", lambda g, x: x.new_empty(x.shape))
def input_grads(g: Tensor, x: Tensor) -> Tensor:
    """g where x, [samples, channels, (depth,) height, width], has each window's maximum."""
    from eachgrad.kernels.cpu.pooling_kernel import route_to_maxima

    x, images = x.contiguous(), math.prod(g.shape[:-2])
    result, sizes = pages.advised(torch.empty_like(x)), (images, x.ndim - 3, *g.shape[-2:])
    route_to_maxima(parts_for(images), x, g.contiguous(), result, sizes)
    return result

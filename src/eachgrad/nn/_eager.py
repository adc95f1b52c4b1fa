"""When a custom autograd Function may stand in for stock operations."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether no tracer, transform, mode or tensor subclass needs to see each operation."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors)
        or torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    )

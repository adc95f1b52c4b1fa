"""When a custom autograd Function may stand in for stock operations."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from eachgrad import internals


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether no tracer, transform, mode or tensor subclass needs to see each operation."""
    if torch.compiler.is_compiling():  # It cannot trace a look at the modes.
        return False
    modes = *internals.function_modes(), *internals.dispatch_modes()
    return not (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors)
        or not all(getattr(mode, "follows_tuned_kernels", False) for mode in modes)
        or internals.are_transforms_active()
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    )

"""Keeping one sample's NaN from the others where a zero gradient is all that separates them.

The probe and the generic path silence a sample by zeroing its gradient, but 0 × NaN is NaN.
"""

from typing import Any

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.errors import NotSeparable
from eachgrad.internals import TorchDispatchMode, tree_leaves, tree_map_only

_LARGE = 2.0**15  # Stands in for inf: it fits float16, and exp(-_LARGE) is still zero.


def _can_hold_nan(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout is torch.strided


class FiniteInputs(TorchDispatchMode):
    """Runs every operation with finite stand-ins for its NaN and inf inputs.

    A result that is the same under two values of ``fill`` does not depend on the stand-ins.
    """

    def __init__(self, fill: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stand_ins = fill, fill * _LARGE, -fill * _LARGE

    def _finite(self, tensor: Tensor) -> Tensor:
        if not _can_hold_nan(tensor):
            return tensor
        # Inside a mode, operations overlook a lazy conjugate or negation, and would drop it.
        if tensor.is_conj():
            return internals.conjugate_view(self._finite(internals.conjugate_view(tensor)))
        if tensor.is_neg():
            return internals.negated_view(self._finite(internals.negated_view(tensor)))
        return tensor.nan_to_num(*self._stand_ins)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags or "empty" in func.__name__:
            return func(*args, **kwargs)
        written = args[:1] if internals.schema(func).is_mutable and "out" not in kwargs else ()
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor) and _can_hold_nan(tensor):
                tensor.nan_to_num_(*self._stand_ins)
        result = func(
            *written, *tree_map_only(Tensor, self._finite, args[len(written) :]), **kwargs
        )
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and _can_hold_nan(tensor) and bool(tensor.isnan().any()):
                if torch.Tag.pointwise not in func.tags:
                    raise NotSeparable(
                        f"One sample makes {func} return NaN, and eachgrad cannot keep that from "
                        "the other samples here. Remove the sample, or run the samples one by one."
                    )
                tensor.masked_fill_(tensor.isnan(), 0)  # 0 / 0, where the gradient was silenced.
        return result

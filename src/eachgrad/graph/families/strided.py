"""In-place operations on views, such as ``ReLU(inplace=True)`` after a linear layer on sequences.

Autograd describes these by memory strides, and its nodes do not show them. A dry run of the node
on a tensor without data does.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from eachgrad.graph import nodes
from eachgrad.graph.derive import UNKNOWN, Step, Verdict, derives
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Shape

_ALLOCATIONS = frozenset({"new_empty_strided", "new_zeros", "as_strided", "scalar_tensor"})
_ELEMENTWISE = frozenset(
    {"copy_", "clone", "detach", "zeros_like", "_to_copy", "masked_fill"}
    | {f"{name}_backward" for name in ("leaky_relu", "elu", "hardtanh", "hardswish", "threshold")}
)


@dataclass(frozen=True)
class Window:
    """Where a tensor's elements lie in memory."""

    shape: Shape
    strides: Shape
    offset: int

    def memory_block(self, layout: Layout) -> int | None:
        """``b`` such that the element at address ``a`` is in slice ``(a // b) % period``."""
        axis = layout.axis(self.shape)
        if axis is None or self.strides[axis[0]] == 0:
            return None
        step = self.strides[axis[0]]
        block = step * axis[1]
        span = block * layout.period
        others = (dim for dim in range(len(self.shape)) if dim != axis[0])
        # The other dimensions must move within one index of the axis, or by whole periods.
        reach = sum((self.shape[dim] - 1) * (self.strides[dim] % span) for dim in others)
        return block if self.offset % span + reach < step else None

    def layout_like(self, other: "Window", layout: Layout) -> Layout | None:
        """This window's layout, given that of another window on the same memory."""
        block = other.memory_block(layout)
        for dim, stride in enumerate(self.strides):
            if block is not None and stride and block % stride == 0:
                candidate = layout.moved(self.shape, dim, block // stride)
                if self.memory_block(candidate) == block:
                    return candidate
        return None


class _NotElementwiseError(Exception):
    pass


class _DryRun(TorchDispatchMode):
    """Notes the windows that a node opens, and stops at any work that is not elementwise."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.windows: list[Window] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "squeeze":
            return func(*args)
        if name in _ALLOCATIONS:
            result = func(*args, **(kwargs or {}))
            self.windows.append(Window(result.shape, result.stride(), result.storage_offset()))
            return result
        if name not in _ELEMENTWISE and torch.Tag.pointwise not in func.tags:
            raise _NotElementwiseError
        if name.endswith("_"):
            return args[0]
        shapes = [value.shape for value in args if isinstance(value, Tensor)]
        return torch.empty(torch.broadcast_shapes(*shapes), dtype=args[0].dtype, device="meta")


def _windows(step: Step) -> list[Window]:
    dtype = nodes.metadata((step.node, step.output)).dtype
    grad = torch.empty(step.shape, dtype=dtype, device="meta")
    run = _DryRun()
    try:
        with torch.no_grad(), run:
            step.node(grad)
    except (_NotElementwiseError, RuntimeError):
        return []
    return run.windows


@derives("AsStrided")
def view_of_changed_base(step: Step) -> Verdict:
    windows = _windows(step)
    if len(windows) != 3:  # The memory, the view and the base.
        return UNKNOWN
    view = Window(step.shape, step.setting("stride"), windows[1].offset)
    return windows[2].layout_like(view, step.layout) or UNKNOWN


@derives("CopySlices")
def change_through_view(step: Step) -> Verdict:
    """Slot 0 is the base before the change; the others are broadcast against the view."""
    windows = _windows(step)
    if len(windows) < 2 or prod(windows[0].shape) != prod(step.shape):
        return UNKNOWN
    if step.slot == 0:
        return step.layout
    base, view = windows[:2]
    layout = view.layout_like(base, step.layout)
    if layout is None:
        return UNKNOWN
    return Step(step.node, 0, layout, tuple(view.shape), step.slot, step.input_shape).broadcast()

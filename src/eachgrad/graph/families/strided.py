"""In-place operations on views, such as ``ReLU(inplace=True)`` after a linear layer on sequences.

Autograd describes these by memory strides, and its nodes do not show them. A dry run of the node
on a tensor without data does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.graph.derive import UNKNOWN, NodeStep, Routed, Verdict, derives, routes
from eachgrad.graph.families.indexing import scattered, unbroadcast
from eachgrad.graph.layout import Grid, Layout, varying
from eachgrad.graph.nodes import Shape
from eachgrad.internals import TorchDispatchMode

_ALLOCATIONS = frozenset({"new_empty_strided", "new_zeros", "as_strided", "scalar_tensor"})
_ELEMENTWISE = frozenset(
    {"copy_", "clone", "detach", "zeros_like", "_to_copy", "masked_fill"}
    | {f"{name}_backward" for name in ("leaky_relu", "elu", "hardtanh", "hardswish", "threshold")}
)


@dataclass(frozen=True)
class MemoryWindow:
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

    def layout_like(self, other: "MemoryWindow", layout: Layout) -> Layout | None:
        """This window's layout, given that of another window on the same memory."""
        block = other.memory_block(layout)
        for dim, stride in enumerate(self.strides):
            if block is not None and stride and block % stride == 0:
                candidate = layout.moved(self.shape, dim, block // stride)
                if self.memory_block(candidate) == block:
                    return candidate
        return None

    def addresses(self, dims: Sequence[int]) -> Grid:
        """Of the elements that lie along ``dims``, at the start of the other dimensions."""
        sizes = [size if dim in dims else 1 for dim, size in enumerate(self.shape)]
        terms = map(np.multiply, np.indices(sizes, sparse=True), self.strides)
        return np.asarray(sum(terms, self.offset))

    def indices_in(self, base: "MemoryWindow", dims: Sequence[int]) -> tuple[Grid, ...]:
        """Where this window's elements lie along ``dims`` of a dense one, and zero elsewhere."""
        block = min(base.strides[dim] for dim in dims)
        span = max(base.strides[dim] * base.shape[dim] for dim in dims)
        moving = [dim for dim, stride in enumerate(self.strides) if stride % span]
        short = [dim for dim in moving if self.strides[dim] < block]
        addresses = self.addresses([dim for dim in moving if dim not in short]) - base.offset
        reach = sum((self.shape[dim] - 1) * self.strides[dim] for dim in short)
        if (addresses % block + reach >= block).any():
            addresses = self.addresses(moving) - base.offset
        return tuple(
            addresses // base.strides[dim] % size if dim in dims else np.zeros_like(addresses)
            for dim, size in enumerate(base.shape)
        )

    @property
    def is_dense(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != reach:
                return False
            reach *= size
        return True


class _NotElementwiseError(Exception):
    pass


class _DryRun(TorchDispatchMode):
    """Notes the windows that a node opens, and stops at any work that is not elementwise."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.windows: list[MemoryWindow] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would spend seconds importing it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "squeeze":
            return func(*args)
        if name in _ALLOCATIONS:
            result = func(*args, **(kwargs or {}))
            self.windows.append(
                MemoryWindow(result.shape, result.stride(), result.storage_offset())
            )
            return result
        if name not in _ELEMENTWISE and torch.Tag.pointwise not in func.tags:
            raise _NotElementwiseError
        if name.endswith("_"):
            return args[0]
        shapes = [value.shape for value in args if isinstance(value, Tensor)]
        return torch.empty(torch.broadcast_shapes(*shapes), dtype=args[0].dtype, device="meta")


def _windows(step: NodeStep) -> list[MemoryWindow]:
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
def view_of_changed_base(step: NodeStep) -> Verdict:
    windows = step.once(_windows)
    if len(windows) != 3:  # The memory, the view and the base.
        return UNKNOWN
    view = MemoryWindow(step.shape, step.setting("stride"), windows[1].offset)
    return windows[2].layout_like(view, step.layout) or UNKNOWN


@routes("AsStrided")
def part_of_changed_base(step: NodeStep) -> Routed:
    if step.layout.period == 1 and prod(step.shape) >= prod(step.input_shape):
        return step.layout
    windows = step.once(_windows)
    dims = [dim for dim, size in enumerate(step.input_shape) if size > 1]
    if len(windows) != 3 or not dims or not windows[2].is_dense:
        return UNKNOWN
    base, view = windows[2], MemoryWindow(step.shape, step.setting("stride"), windows[1].offset)
    addresses = view.addresses(range(len(step.shape))) - base.offset
    if addresses.min() < 0 or addresses.max() >= prod(base.shape):
        return UNKNOWN
    return scattered(step.grid(), step.input_shape, view.indices_in(base, dims))


@derives("CopySlices")
def change_through_view(step: NodeStep) -> Verdict:
    """Slot 0 is the base before the change; the others are broadcast against the view."""
    windows = step.once(_windows)
    if len(windows) < 2 or prod(windows[0].shape) != prod(step.shape):
        return UNKNOWN
    if step.slot == 0:
        return step.layout
    base, view = windows[:2]
    layout = view.layout_like(base, step.layout)
    if layout is None:
        return UNKNOWN
    return replace(step, layout=layout, shape=tuple(view.shape)).broadcast()


@routes("CopySlices")
def change_of_a_part(step: NodeStep) -> Routed:
    if step.layout.period == 1:
        return step.layout
    windows, grid = step.once(_windows), step.grid()
    if len(windows) < 2 or windows[0].shape != step.shape or not windows[0].is_dense:
        return UNKNOWN
    if step.slot == 0:
        return step.layout
    base, view = windows[:2]
    return unbroadcast(np.asarray(grid[view.indices_in(base, varying(grid))]), step.input_shape)

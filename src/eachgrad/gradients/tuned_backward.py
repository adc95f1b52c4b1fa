"""Tuned kernels for the input gradients that a pass sends on, with nothing changed in torch.

A dispatch mode is on this thread's stack only while one convolution node runs. If the node raises,
autograd restores the stack, as it does all thread-local state.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from eachgrad import internals
from eachgrad.gradients.plan import Plan
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Node
from eachgrad.internals import TorchDispatchMode
from eachgrad.kernels.convolution import Geometry, may_tune_input_grads, tuned_input_grads

_INPUT_ONLY = [True, False, False]


class _TunedConvolution(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would spend seconds importing it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution_backward.default and args[-1] == _INPUT_ONLY:
            g, x, weight, _, stride, padding, dilation, _, _, groups, _ = args
            geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
            if (grad := tuned_input_grads(x, g, weight, geometry)) is not None:
                return grad, None, None
        return func(*args, **(kwargs or {}))


def _suits(plan: Plan, node: Node) -> bool:
    if nodes.operation(node) != "Convolution" or (node, 0) not in plan.ownership.layouts:
        return False
    output = nodes.metadata((node, 0))
    if not may_tune_input_grads(output.device, output.dtype):
        return False
    # Within a tile, rounding errors and NaN spread, so each image must be one sample's.
    axis = plan.ownership.layouts[node, 0].axis(tuple(output.shape))
    if plan.count > 1 and (axis is None or axis[0] != 0):
        return False
    # Unpacking may rerun a checkpointed forward pass, which a mode could make take another path.
    return not (nodes.setting(node, "transposed") or nodes.is_packed(node, "weight"))


@contextmanager
def tuning(plan: Plan) -> Iterator[dict[Node, Callable[[], None]]]:
    """Yield, for each node to be tuned, what its last pre-hook must call."""
    # torch 2.10 pops a freed object if the stack held the last reference to it.
    mode = _TunedConvolution()  # type: ignore[no-untyped-call]

    def start() -> None:
        internals.push_dispatch_mode(mode)

    def finish(*_: object) -> None:
        internals.pop_dispatch_mode()

    tuned = [node for node in plan.running if _suits(plan, node)]
    with ExitStack() as hooks:
        for node in tuned:
            hooks.enter_context(node.register_hook(finish))
        yield dict.fromkeys(tuned, start)

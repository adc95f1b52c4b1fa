"""The one place that reads the private attributes of autograd's nodes and engine.

``tests/graph/test_nodes.py`` fails when a torch release changes them.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import GraphExecGroup

from eachgrad import internals

Node: TypeAlias = Any
Edge: TypeAlias = tuple[Node, int]  # A node, and one output of the operation that it undoes.
Shape: TypeAlias = tuple[int, ...]
Grads: TypeAlias = Sequence[Tensor | None]  # By output or by slot.


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def gradient_edges(edges: Sequence[Edge]) -> Any:
    """``edges`` as ``torch.autograd.grad`` takes them."""
    return [GradientEdge(*edge) for edge in edges]


def name(node: Node) -> str:
    return type(node).__name__


def is_custom(node: Node) -> bool:
    """Whether a ``torch.autograd.Function`` made the node, so that it may compute anything."""
    return isinstance(node, BackwardCFunction)


def function_class(node: Node) -> type | None:
    return getattr(node, "_forward_cls", None)


def operation(node: Node) -> str:
    """The name without the overload for torch's own nodes: ``Mul`` for ``MulBackward1``."""
    kind: type = type(node)
    return _operation(kind)


@lru_cache(maxsize=1024)
def _operation(kind: type) -> str:
    return "" if issubclass(kind, BackwardCFunction) else without_overload(kind.__name__)


def without_overload(node_name: str) -> str:
    return re.sub(r"Backward\d+$", "", node_name)


def sequence_number(node: Node) -> int:
    """Later operations of one thread have higher numbers."""
    return int(node._sequence_nr())


def next_sequence_number() -> int:
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_backward_or_transform() -> bool:
    """Whether a forward pass now is a checkpoint's second one, or runs under ``torch.func``."""
    return in_backward() or internals.are_transforms_active()


def backward_keeps_graph() -> bool:
    """The ``retain_graph`` of the backward pass that is running."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def running() -> Node:
    """The node whose hook is being called. A hook that held its node would keep it alive."""
    return torch._C._current_autograd_node()


def will_run(node: Node) -> bool:
    """Whether the backward pass that is running includes ``node``."""
    return torch._C._will_engine_execute_node(node)


def metadata(edge: Edge) -> Any:
    """The ``shape``, ``dtype`` and ``device`` of the tensor at ``edge``."""
    return edge[0]._input_metadata[edge[1]]


def zeros(edge: Edge) -> Tensor:
    """A gradient of zeros for the tensor at ``edge``."""
    like = metadata(edge)
    return torch.zeros(list(like.shape), dtype=like.dtype, device=like.device)


def outputs(node: Node) -> Sequence[Any]:
    """Every output's ``metadata``. A look at one takes as long as a look at all."""
    found: Sequence[Any] = node._input_metadata
    return found


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def saves(node: Node, attribute: str) -> bool:
    return is_custom(node) or hasattr(type(node), f"_saved_{attribute}")


def saves_tensor(node: Node, attribute: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{attribute}")


def is_packed(node: Node, attribute: str) -> bool:
    """Whether reading a saved tensor calls a hook, as it does in a checkpoint."""
    return getattr(node, f"_raw_saved_{attribute}").unpack_hook is not None


def has_packed(node: Node) -> bool:
    """Whether that is so for any tensor that one of torch's own nodes has saved."""
    kind: type = type(node)
    raw = (getattr(node, attribute) for attribute in _raw_attributes(kind))
    return any(getattr(saved, "unpack_hook", None) is not None for saved in raw)


@lru_cache(maxsize=1024)
def _raw_attributes(kind: type) -> list[str]:
    return [attribute for attribute in dir(kind) if attribute.startswith("_raw_saved_")]


def saves_sparse(node: Node, attribute: str) -> bool:
    """False in a checkpoint, where a look would run the forward pass again."""
    if is_packed(node, attribute):
        return False
    tensor = getattr(node, f"_saved_{attribute}")
    return tensor is not None and tensor.layout is not torch.strided


def is_packing() -> bool:
    """Whether tensors saved now would go to a hook, as they do in a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def packing_hooks() -> Any:
    """The pair of hooks that would pack and unpack a tensor saved now, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _plain(value: Any) -> Any:
    if isinstance(value, int):  # Negative dimensions come back as unsigned 64-bit integers.
        return value - 2**64 if value >= 2**63 else value
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.detach() if isinstance(value, Tensor) else value


class Saved:
    """Reads what nodes saved in the forward pass, for the length of one backward pass.

    A non-reentrant checkpoint hands out each tensor once per execution group. Reading in a group
    of our own leaves the backward pass its copy, and recomputes each region once for all reads.
    """

    def __init__(self) -> None:
        self._group = GraphExecGroup()

    def read(self, node: Node, attribute: str, *, attached: bool = False) -> Any:
        """A custom Function's ``save_for_backward`` tuple is called ``tensors``."""
        prefix = "saved_" if is_custom(node) else "_saved_"
        value = self._in_group(getattr, node, prefix + attribute)
        return value if attached else _plain(value)

    def call(self, node: Node, grads: Grads) -> Grads:
        """What one of torch's own nodes gives, before autograd casts it or undoes broadcasting."""
        results = self._in_group(node, *grads)
        return results if isinstance(results, tuple) else (results,)

    def _in_group(self, function: Any, *arguments: Any) -> Any:
        engine: Any = torch._C
        outer = engine._get_graph_exec_group()
        engine._set_graph_exec_group(self._group)
        try:
            return function(*arguments)
        finally:
            engine._set_graph_exec_group(outer)


def setting(node: Node, attribute: str) -> Any:
    """A saved value that is not a tensor: a dimension, a stride, a flag."""
    return _plain(getattr(node, f"_saved_{attribute}"))


def call(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One node's vector-Jacobian product, one gradient per slot, as the engine would give it.

    During a backward pass a node skips the gradients that the pass skips, so call it outside.
    """
    with GraphExecGroup():  # Recompute a checkpointed region once, not once per saved tensor.
        results = _call_custom(node, grads) if is_custom(node) else node(*grads)
    results = results if isinstance(results, (tuple, list)) else [results]
    return [
        None if grad is None or edge[0] is None else _conformed(grad, edge)
        for grad, edge in zip(results, node.next_functions, strict=False)
    ]


def _conformed(grad: Tensor, edge: Edge) -> Tensor:
    wanted = metadata(edge)
    return dense(grad).sum_to_size(wanted.shape).to(wanted.device, wanted.dtype)


def _call_custom(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    # The engine fills in missing gradients with zeros.
    filled = [zeros((node, k)) if grad is None else grad for k, grad in enumerate(grads)]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    # `backward` returns one value per argument, but only tensors have edges.
    wanted = (grad for grad, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if child is None else next(wanted) for child, _ in node.next_functions]

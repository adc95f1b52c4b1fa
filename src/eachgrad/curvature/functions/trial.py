"""A trial run of a Function's backward, in which each tensor that autograd lost gets a stand-in.

If the gradients depend on a stand-in, their own derivative lacks a term.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from eachgrad import internals
from eachgrad.arguments import is_integer
from eachgrad.curvature.functions.reading import KeptPlaces
from eachgrad.curvature.trials import noise
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Node
from eachgrad.internals import tree_leaves, tree_map

_OUT_OF_TORCH = frozenset(["item", "tolist", "numpy", "data_ptr", "__float__", "__array__"])
_CONVERSIONS = frozenset(["item", "tolist", "numpy", "float"])


def hidden_from_autograd(node: Node, slots: Collection[int], *, linear: bool) -> str | None:
    """How the backward hides a part of the gradients at ``slots``, if it does.

    With ``linear``, only their dependence on the incoming gradients counts.
    """
    trial = _BackwardTrial(node, linear)
    try:
        with torch.enable_grad():
            trial.judge(slots)
    except _Hidden as reason:
        return str(reason)
    except RuntimeError as error:
        if "a second time" in str(error) or "inplace operation" in str(error):
            raise  # The graph is at fault, not the Function.
        return f"cannot be recorded ({str(error).rstrip('.')})"
    return None


class _Hidden(Exception):
    """The message goes on from "its backward"."""


@dataclass
class _StandIn:
    leaf: Tensor
    reason: str
    source: Tensor | None = None  # What it was detached from.
    is_harmless: Callable[[], bool] = bool


def _is_smooth(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_attached(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Context:
    """Stands for ``ctx``."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._eachgrad_read = read

    def __getattr__(self, name: str) -> Any:
        return self._eachgrad_read(name)


class _BackwardTrial(TorchFunctionMode):
    def __init__(self, node: Node, linear: bool) -> None:
        super().__init__()
        self._node, self._linear = node, linear
        self._function: Any = nodes.function_class(node)
        self._stand_ins: list[_StandIn] = []
        self._known: dict[int, Tensor] = {}  # Constants, and what the trial has computed.

    def judge(self, slots: Collection[int]) -> None:
        node, function = self._node, self._function
        grads = [nodes.zeros((node, k)) for k in range(nodes.output_count(node))]
        grads = [noise(g).requires_grad_() + 0.5 if _is_smooth(g) else g for g in grads]
        saved = enumerate(nodes.Saved().read(node, "tensors", attached=True))
        values = {"saved_tensors": tuple(self._admit(f"ctx[{k}]", value) for k, value in saved)}
        values["saved_variables"] = values["saved_tensors"]
        numbers = {name for name, value in vars(node).items() if self._are_lost(name, value)}
        for name, value in vars(node).items():
            if any(map(_is_smooth, tree_leaves(value))):
                values[name] = tree_map(partial(self._admit, f"ctx.{name}"), value)

        def read(name: str) -> Any:
            if name in numbers:
                raise _Hidden(_computed(f"ctx.{name}"))
            return values[name] if name in values else getattr(node, name)

        is_vjp = function.backward is torch.autograd.Function.backward
        with self:
            returned = (function.vjp if is_vjp else function.backward)(_Context(read), *grads)
        returned = returned if isinstance(returned, tuple) else (returned,)
        needed = (grad for grad, is_ in zip(returned, node.needs_input_grad, strict=False) if is_)
        edges = (slot for slot, (child, _) in enumerate(node.next_functions) if child is not None)
        results = [
            g for slot, g in zip(edges, needed, strict=True) if slot in slots and g is not None
        ]
        if not all(result.requires_grad or not result.any() for result in results):
            raise _Hidden("computes the gradients outside autograd")
        self._weigh([result for result in results if result.requires_grad])

    @cached_property
    def _kept(self) -> KeptPlaces:
        return KeptPlaces(self._function, self._node.needs_input_grad)

    def _admit(self, place: str, value: Any) -> Any:
        """The trial's copy of something that the forward pass kept."""
        if not _is_smooth(value):
            return value
        if not self._linear and self._is_input_or_output(value):
            return value.detach().requires_grad_().clone()
        if self._linear or self._kept.is_constant(place):
            return self._known.setdefault(id(value := value.detach()), value)
        return self._stand_in(value, _computed(place))

    def _is_input_or_output(self, tensor: Tensor) -> bool:
        # A view made in the forward pass claims to require a gradient, and has no node.
        if not tensor.requires_grad or (
            tensor.grad_fn is None and internals.base(tensor) is not None
        ):
            return any(getattr(edge[0], "variable", None) is tensor for edge in self._inputs)
        edge = nodes.edge_of(tensor)
        return edge[0] is self._node or edge in self._inputs

    @property
    def _inputs(self) -> Sequence[nodes.Edge]:
        return self._node.next_functions  # type: ignore[no-any-return]

    def _are_lost(self, name: str, value: Any) -> bool:
        """Whether it holds numbers, outside any tensor, that may come from the inputs' values."""
        if self._linear or not any(map(_is_number, tree_leaves(value))):
            return False
        if self._kept.is_unread:
            return not _CONVERSIONS.isdisjoint(self._function.forward.__code__.co_names)
        return not self._kept.is_constant(f"ctx.{name}")

    def _stand_in(self, value: Tensor, reason: str, **details: Any) -> Tensor:
        with torch.enable_grad():
            leaf = value.detach().requires_grad_()
            self._stand_ins.append(_StandIn(leaf, reason, **details))
            return leaf.clone()

    def _met(self, value: Any) -> Any:
        """A tensor from outside ``ctx``. One that outlives the trial was there before it."""
        if self._linear or not _is_smooth(value) or value.requires_grad or id(value) in self._known:
            return value
        alive = weakref.ref(value)
        harmless = (lambda: False) if self._kept.leaks else (lambda: alive() is not None)
        reason = "uses a tensor that is none of its saved inputs and outputs"
        return self._stand_in(value, reason, is_harmless=harmless)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not internals.is_forward_ad_enabled():  # In another Function's forward, which answers.
            return self._noted(func(*args, **(kwargs or {})))
        args, kwargs = tree_map(self._met, (args, kwargs or {}))
        name, source = func.__name__, next(filter(_is_attached, tree_leaves((args, kwargs))), None)
        # These take no more than a shape or a dtype from some of their arguments.
        if source is None or name == "to" or name.endswith(("_like", "_as")) or name[:4] == "new_":
            return self._noted(func(*args, **kwargs))
        if name in _OUT_OF_TORCH:
            raise _Hidden(f"takes values out of torch with {name}")
        result = func(*args, **kwargs)
        if not torch.is_grad_enabled():
            if name == "__setitem__" or any(map(_is_smooth, tree_leaves(result))):
                raise _Hidden("runs without recording, as once_differentiable makes it")
            return result

        def mended(value: Any) -> Any:
            is_cut = _is_smooth(value) and not value.requires_grad
            return self._stand_in(value, "detaches a tensor", source=source) if is_cut else value

        return tree_map(mended, result) if any(map(_is_smooth, tree_leaves(result))) else result

    def _noted(self, result: Any) -> Any:
        self._known.update((id(leaf), leaf) for leaf in filter(_is_smooth, tree_leaves(result)))
        return result

    def _weigh(self, results: list[Tensor]) -> None:
        """A detached shift that cancels, as in a stable softmax, leaves only rounding errors."""
        stand_ins = [stand_in for stand_in in self._stand_ins if not stand_in.is_harmless()]
        if not (results and stand_ins):
            return
        ends = [t for s in stand_ins for t in (s.leaf, s.leaf if s.source is None else s.source)]
        directions = [noise(result) - 0.25 for result in results]
        slopes = torch.autograd.grad(results, ends, directions, materialize_grads=True)
        sizes = [slope.nan_to_num(0, 0, 0).norm() for slope in slopes]
        for stand_in, lost, seen in zip(stand_ins, sizes[::2], sizes[1::2], strict=True):
            if lost > torch.finfo(lost.dtype).eps ** 0.5 * seen:
                raise _Hidden(stand_in.reason)


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fc"
    return isinstance(value, Number) and not (is_integer(value) or isinstance(value, bool))


def _computed(place: str) -> str:
    place = place.replace("ctx[", "ctx.saved_tensors[")
    return f"uses {place}, which its forward may have computed where autograd does not record"

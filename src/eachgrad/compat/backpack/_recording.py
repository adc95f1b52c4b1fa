"""``extend``: noting where in the autograd graph each module's call begins and ends.

The notes hang on the graph's nodes, so each graph stands alone and takes its notes with it. They
refer to no node and to no attached tensor: such a cycle could never be collected.
"""

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from eachgrad import internals
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Shape
from eachgrad.internals import LossBase, tree_leaves, tree_map

Module = TypeVar("Module", bound=nn.Module)
EdgeKey: TypeAlias = tuple[object, int]  # An edge, with its node's token in place of the node.

CALLS, TOKEN = "eachgrad.calls", "eachgrad.token"  # In a node's metadata.
_EXPOSED = "_eachgrad_exposed"  # On a module: whose values it shows, and under which names.
_clock = itertools.count()


class _RecordingState(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.busy = False  # Whether the passes that are running are ours.
        self.open: list[tuple[int, list[EdgeKey | None]]] = []  # The calls that have not returned.


state = _RecordingState()


@contextmanager
def busy() -> Iterator[None]:
    before, state.busy = state.busy, True
    try:
        yield
    finally:
        state.busy = before


@dataclass(eq=False)
class ModuleCall:
    """One forward call. Its lists have one entry per tensor, and None where there is no graph."""

    module: nn.Module
    started: int
    finished: int
    inputs: list[EdgeKey | None]
    outputs: list[EdgeKey | None]
    input_shapes: list[Shape]
    output_shapes: list[Shape]
    stamp: list[Any] | None  # For what may be a loss.
    held: list[Any]  # Detached: args, kwargs and the first output.
    tensors: list[weakref.ref[Tensor]]  # Its inputs and outputs themselves.

    def values(self) -> list[Any]:
        if not self.held:
            raise EachgradError(
                "The graph behind the loss has been freed by an earlier backward pass. Give that "
                "pass retain_graph=True, or run the forward pass again."
            )
        return self.held

    def expose(self) -> None:
        """Set ``module.input0``, ``module.input1``, ... and ``module.output``."""
        args, _, output = self.values()
        memory_cleanup(self.module)
        values = {f"input{k}": x for k, x in enumerate(args)} | {"output": output}
        # A module may use such a name itself, as BERT's layers do.
        free = {name: value for name, value in values.items() if not hasattr(self.module, name)}
        vars(self.module).update(free, **{_EXPOSED: (self.started, list(free))})

    def hide(self) -> None:
        if vars(self.module).get(_EXPOSED, [None])[0] == self.started:
            memory_cleanup(self.module)

    def release(self) -> None:
        self.hide()
        self.held = []


def memory_cleanup(module: nn.Module) -> None:
    """Drop ``input0``, ``input1``, ... and ``output`` from the module."""
    for name in vars(module).pop(_EXPOSED, (None, ()))[1]:
        vars(module).pop(name, None)


@contextmanager
def sparing_retained_gradients(calls: Iterable[ModuleCall]) -> Iterator[None]:
    """``retain_grad`` adds every pass to an activation's ``.grad``, so undo those of this block."""
    alive = (reference() for call in calls for reference in call.tensors)
    before = [
        (tensor, tensor.grad) for tensor in alive if tensor is not None and tensor.retains_grad
    ]
    try:
        yield
    finally:
        for tensor, grad in before:
            tensor.grad = grad


def _detached(module: nn.Module, tree: Any) -> Any:
    return tree.detach() if isinstance(tree, Tensor) else tree_map(partial(_leaf, module), tree)


def _leaf(module: nn.Module, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    # An object that a container hands round, such as a cache, may hold attached tensors.
    is_container = next(module.children(), None) is not None
    return None if is_container and not isinstance(leaf, (int, float, str)) else leaf


def _whole(tensor: Tensor) -> Tensor:
    """The tensor that ``tensor`` merely reshapes: a view's node may drop out of the graph."""
    base = internals.base(tensor)
    if base is None or base.grad_fn is None or base.numel() != tensor.numel():
        return tensor
    same = base.is_contiguous() and tensor.is_contiguous() and base.dtype == tensor.dtype
    return base if same else tensor


def _key(tensor: Tensor) -> EdgeKey | None:
    if not tensor.requires_grad:
        return None
    node, output = nodes.edge_of(_whole(tensor))
    return node.metadata.setdefault(TOKEN, object()), output


def tensors_in(tree: Any) -> list[Tensor]:
    """The usual containers are spelled out, because this runs in every call of a module."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, dict):
        return [
            t for part in (tree.values() if type(tree) is dict else tree) for t in tensors_in(part)
        ]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def stamp(module: nn.Module, inputs: list[Tensor]) -> list[Any]:
    """Differs once the module's settings, its weights or these inputs have changed."""
    buffers = list(module.buffers(recurse=False))
    settings = [getattr(module, name, None) for name in getattr(module, "__constants__", ())]
    versions = [
        internals.version(tensor) for tensor in inputs + buffers if not tensor.is_inference()
    ]
    return [*settings, *map(id, buffers), *versions]


def _is_on() -> bool:
    wanted = state.recording and not state.busy and torch.is_grad_enabled()
    return wanted and not nodes.in_backward_or_transform()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    # Now, because a module that works in place gives its input another node.
    if _is_on():
        state.open.append((next(_clock), list(map(_key, tensors_in((args, kwargs))))))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after(module: nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
    if not (_is_on() and state.open):
        return
    (started, inputs), outputs = state.open.pop(), tensors_in(result)
    made = [_whole(output) for output in outputs if output.grad_fn is not None]
    if not made:
        return
    given = tensors_in((args, kwargs))
    call = ModuleCall(
        module,
        started,
        next(_clock),
        inputs,
        [None if output.grad_fn is None else _key(output) for output in outputs],
        [tuple(x.shape) for x in given],
        [tuple(output.shape) for output in outputs],
        stamp(module, given) if isinstance(module, LossBase) or not outputs[0].dim() else None,
        [
            tuple(_detached(module, value) for value in args),
            {name: _detached(module, value) for name, value in kwargs.items()},
            outputs[0].detach(),
        ],
        [weakref.ref(tensor) for tensor in given + outputs if tensor.grad_fn is not None],
    )
    for output in made:
        nodes.edge_of(output)[0].metadata.setdefault(CALLS, []).append(call)
        output.register_hook(partial(_release_with_the_graph, call))
    call.expose()


def _release_with_the_graph(call: ModuleCall, _: Tensor) -> None:
    if not (state.busy or nodes.backward_keeps_graph()):
        call.release()


def extend(module: Module, debug: bool = False, use_converter: bool = False) -> Module:
    """Make ``module`` and its children note their calls, and return it. Twice is as good as once.

    ``use_converter`` is accepted and changes nothing: any forward pass works as it is.
    """
    if not isinstance(module, nn.Module):
        raise InvalidArgument(
            f"extend got a {type(module).__name__}. Pass the model or the loss as a "
            "torch.nn.Module, such as nn.CrossEntropyLoss()."
        )
    if debug:
        print("[DEBUG] Extending", module)
    if _before not in internals.forward_pre_hooks(module):
        module.register_forward_pre_hook(_before, with_kwargs=True)
        module.register_forward_hook(_after, with_kwargs=True, always_call=True)
    for child in module.children():
        if not isinstance(child, ParametrizationList):  # These make weights, and see no samples.
            extend(child, debug)
    return module


class disable:
    """Forward passes in this block leave no notes, so ``backpack`` computes nothing for them."""

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(state.recording)
        state.recording = False

    def __exit__(self, *_: object) -> None:
        state.recording = self._before.pop()

    @staticmethod
    def should_store_io() -> bool:
        return state.recording

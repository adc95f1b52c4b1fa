"""``backpack``: running the extensions around each backward pass that starts in its block."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from eachgrad import releases
from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._recording import ModuleCall, busy, sparing_retained_gradients, state
from eachgrad.compat.backpack.custom_module.branching import Parallel, _Branch
from eachgrad.compat.backpack.custom_module.reduce_tuple import ReduceTuple
from eachgrad.compat.backpack.extensions.backprop_extension import BackpropExtension, Values
from eachgrad.errors import InvalidArgument
from eachgrad.gradients.result import exact_arithmetic

# What each way to start a backward pass calls its roots and their gradients.
_STARTERS: dict[Any, tuple[str, str]] = {
    Tensor.backward: ("self", "gradient"),
    torch.autograd.backward: ("tensors", "grad_tensors"),
    torch.autograd.grad: ("outputs", "grad_outputs"),
}
_CONTAINERS = (nn.Sequential, Parallel, _Branch, ReduceTuple, GraphModule)


class backpack:
    """In this block, a backward pass also leaves each extension's quantity on the parameters.

    Args:
        exts: instances of the classes in ``extensions``.
        extension_hook: called with each module, from the loss to the inputs, once its parameters
            have their quantities, and while it has ``input0`` and ``output``.
        debug: print each step.
        retain_graph: leave ``input0`` and ``output`` on the modules.
    """

    def __init__(
        self,
        *exts: BackpropExtension,
        extension_hook: Callable[[nn.Module], None] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
    ) -> None:
        for extension in exts:
            if not isinstance(extension, BackpropExtension):
                raise InvalidArgument(
                    f"backpack expects instances of BackpropExtension, but got {extension!r}. Call "
                    "a class from eachgrad.compat.backpack.extensions, as in BatchGrad()."
                )
        self.exts, self.extension_hook = exts, extension_hook
        self.debug, self.retain_graph = debug, retain_graph
        self._mode: Any = _Interceptor(self._run)

    def __enter__(self) -> None:
        self._mode.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._mode.__exit__(*exception)

    def _run(self, start: Callable[..., Any], given: dict[str, Any]) -> Any:
        roots, cotangents = (_listed(given.get(name)) for name in _STARTERS[start])
        if not all(isinstance(root, Tensor) and root.requires_grad for root in roots):
            return start(**given)
        if given.get("is_grads_batched"):
            raise InvalidArgument("backpack takes one gradient at a time. Drop is_grads_batched.")
        create_graph = bool(given.get("create_graph"))
        backward = Backward(roots, cotangents, _listed(given.get("inputs")), create_graph)
        # First, so that a refusal leaves `.grad` and the graph as they were.
        if self.exts and backward.parameters:
            backward.check_terms()
        with exact_arithmetic(roots[0].device), sparing_retained_gradients(backward.calls):
            values = [ext._run(backward) if backward.parameters else {} for ext in self.exts]
        closures = any(extension._needs_graph_afterwards for extension in self.exts)
        keeps_graph = create_graph if given.get("retain_graph") is None else given["retain_graph"]
        result = start(**given | {"retain_graph": keeps_graph or closures})
        for call in {call.module: call for call in backward.calls}.values():
            if call.held:  # An earlier pass may have stopped at this call's output.
                call.expose()
            self._finish(call, backward, values)
            if not (self.retain_graph or closures):
                call.hide()
        for call in backward.calls:
            if not (keeps_graph or self.retain_graph or closures):
                call.release()
        return result

    def _finish(self, call: ModuleCall, backward: Backward, values: Sequence[Values]) -> None:
        for extension, found in zip(self.exts, values, strict=True):
            if self.debug:
                print("[DEBUG] Running extension", extension, "on", call.module)
            for name, parameter in backward.parameters_of(call.module).items():
                if name in found:
                    with exact_arithmetic(parameter.device):
                        setattr(parameter, extension.savefield, found[name]())
        if self.extension_hook is not None and not isinstance(call.module, _CONTAINERS):
            with torch.set_grad_enabled(backward.create_graph):
                self.extension_hook(call.module)


class _Interceptor(TorchFunctionMode):
    """Sees this thread's backward passes before they start, with nothing changed in torch."""

    def __init__(self, run: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not state.busy and releases.is_in_hidden_backward():
            raise releases.hidden_backward()
        if state.busy or func not in _STARTERS:
            return func(*args, **(kwargs or {}))
        with busy():  # An enclosing block stays out of it, too.
            return self._run(func, inspect.signature(func).bind(*args, **(kwargs or {})).arguments)


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, Mapping):
        return list(tensors.values())
    if isinstance(tensors, (Tensor, torch.autograd.graph.GradientEdge)):
        return [tensors]
    return [] if tensors is None else list(tensors)

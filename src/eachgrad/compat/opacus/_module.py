"""The hooks on the user's module, and the wrapper that Opacus's code expects around it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.compat.opacus._check import Call
from eachgrad.compat.opacus._loader import Tickets
from eachgrad.compat.opacus._passes import ForwardPass, Tap
from eachgrad.compat.opacus._tensors import distinct_tensors, map_tensors, record_dim
from eachgrad.compat.opacus._watch import watch
from eachgrad.compat.opacus.validators import ModuleValidator
from eachgrad.errors import EachgradError, SamplesInteract
from eachgrad.privacy.model_state import Snapshot, remedy_for


def _with_gradients(value: Any) -> list[Tensor]:
    return [tensor for tensor in distinct_tensors(value) if tensor.requires_grad]


class _Hook:
    """A bound method as a module hook. A copy of the module gets a hook that does nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self.method = method

    def __call__(self, *arguments: Any) -> Any:
        return self.method(*arguments) if self.method else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class Recorder:
    """Cuts the graph at the module's outputs, and keeps the passes that backward has reached."""

    def __init__(self, module: nn.Module, tickets: Tickets, batch_dim: int) -> None:
        for hook in list(module._forward_hooks.values()):
            if isinstance(hook, _Hook) and hook.method is not None:
                hook.method.__self__.cleanup()  # type: ignore[attr-defined]
        self._module, self._tickets, self._batch_dim = module, tickets, batch_dim
        self.passes: list[ForwardPass] = []
        self.on_forward: Callable[[], None] = lambda: None
        self._start: Snapshot | None = None
        self._padded = self._checking = False
        self._checked: set[object] = set()
        self._handles = [
            module.register_forward_pre_hook(_Hook(self._before), with_kwargs=True),
            module.register_forward_hook(_Hook(self._after), with_kwargs=True),
        ]

    def cleanup(self) -> None:
        """Remove the hooks, so that the module is an ordinary one again."""
        for handle in self._handles:
            handle.remove()
        self.forget()

    remove_hooks = cleanup

    def forget(self) -> None:
        for forward_pass in self.passes:
            forward_pass.forget()
        self.passes = []

    def check(
        self, forward_pass: ForwardPass, parameters: Mapping[str, Tensor], graph: frozenset[str]
    ) -> None:
        """Run the independence check, once for each graph and set of modes."""
        key = (graph, *(layer.training for layer in self._module.modules()))
        if key in self._checked or forward_pass.call is None:
            return
        batched = forward_pass.batched()

        def outputs_of(args: Any, kwargs: Any) -> list[Tensor]:
            outputs = _with_gradients(self._module(*args, **kwargs))
            return [outputs[index] for index in batched]

        self._checking = True
        try:
            if forward_pass.call.check(self._module, parameters, forward_pass.rows(), outputs_of):
                self._checked.add(key)
        finally:
            self._checking = False

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._start, self._padded = None, False
        if self._checking:
            return None
        if torch.is_grad_enabled() or module.training:
            ModuleValidator.validate(module, strict=True)
            self._start = Snapshot(module, copied=())
        if torch.is_grad_enabled() and not self.passes:
            self.on_forward()
        return map_tensors(self._pad, (args, kwargs)) if self._tickets.newest_has(0) else None

    def _pad(self, tensor: Tensor) -> Tensor:
        """Many models fail on an empty batch, so they get a row of zeros that is then cut off."""
        dim = record_dim(tensor, self._batch_dim)
        if tensor.ndim == 0 or tensor.shape[dim]:
            return tensor
        self._padded = True
        return tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])

    def _cut(self, tensor: Tensor) -> Tensor:
        dim = record_dim(tensor, self._batch_dim)
        return tensor.narrow(dim, 0, 0) if tensor.ndim and tensor.shape[dim] == 1 else tensor

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        self._refuse_writes()
        if self._padded:
            output = map_tensors(self._cut, output)
        outputs = _with_gradients(output) if torch.is_grad_enabled() and not self._checking else []
        if not outputs:
            return output
        few = self._tickets.newest_has(0) or self._tickets.newest_has(1)
        if not (few or any(tensor.ndim for tensor in outputs)):
            raise EachgradError(
                "The model returns only a scalar, which cannot be split by record. Return the "
                "batched outputs that the loss is computed from, or one loss for each record."
            )
        inputs = _with_gradients((args, kwargs))
        call = Call(args, kwargs, self._batch_dim, outputs[0].device)
        forward_pass = ForwardPass(call, outputs, self._batch_dim)
        tapped = Tap.apply(forward_pass, self._reached, forward_pass.anchor, *inputs)  # type: ignore[no-untyped-call]
        stand_ins = {id(old): watch(new) for old, new in zip(outputs, tapped, strict=True)}
        return map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), output)

    def _refuse_writes(self) -> None:
        start, self._start = self._start, None
        if start is not None and (written := start.written()):
            start.restore(written)
            name = next(iter(written))
            layer = self._module.get_submodule(name.rpartition(".")[0])
            raise SamplesInteract(
                f"The forward pass writes to {name}, and no noise covers that. {remedy_for(layer)} "
                "eachgrad.PrivateTrainer accepts writes that do not depend on the data."
            )

    def _reached(self, forward_pass: ForwardPass) -> None:
        if forward_pass not in self.passes:
            self.passes.append(forward_pass)


class PrivateModule(nn.Module):
    """Holds the module as ``_module``, as Opacus's GradSampleModule does."""

    def __init__(self, module: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self._module = module
        self.training = module.training
        self._forget, self.remove_hooks = _Hook(recorder.forget), _Hook(recorder.cleanup)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_module" or name.startswith("__"):
                raise
            return getattr(self._module, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._forget()
        super().zero_grad(set_to_none)

    def to_standard_module(self) -> nn.Module:
        """Remove the hooks, and return the user's module."""
        self.remove_hooks()
        return self._module

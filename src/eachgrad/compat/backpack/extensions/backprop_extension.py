"""What every extension does: keep the users' rules, and let them speak before the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.compat.backpack.extensions.module_extension import ModuleExtension
from eachgrad.errors import InvalidArgument

__all__ = ["FAIL_ERROR", "FAIL_SILENT", "FAIL_WARN", "BackpropExtension"]

FAIL_ERROR, FAIL_WARN, FAIL_SILENT = "ERROR", "WARNING", "SILENT"

Values: TypeAlias = dict[str, Callable[[], Any]]
"""By parameter. A value is asked for when its module's turn comes, so a hook can free each."""
Arriving: TypeAlias = Callable[[ModuleCall], Any]
"""What BackPACK would have carried down to a call's output."""


def ready(values: Mapping[str, Any]) -> Values:
    return {name: (lambda value=value: value) for name, value in values.items()}  # type: ignore[misc]


class BackpropExtension(ABC):
    _built_in: ClassVar[tuple[type[nn.Module], ...]] = ()  # As in BackPACK, these need `overwrite`.
    _needs_graph_afterwards: ClassVar[bool] = False

    def __init__(
        self,
        savefield: str,
        module_exts: Mapping[type[nn.Module], ModuleExtension] | None = None,
        fail_mode: str = FAIL_ERROR,
        subsampling: Sequence[int] | None = None,
    ) -> None:
        if fail_mode not in (FAIL_ERROR, FAIL_WARN, FAIL_SILENT):
            raise InvalidArgument(
                f"fail_mode is {fail_mode!r}. Use 'ERROR', 'WARNING' or 'SILENT'."
            )
        self.savefield = savefield
        self._module_extensions = dict(module_exts or {})
        self._fail_mode, self._subsampling = fail_mode, subsampling

    def set_module_extension(
        self, module: type[nn.Module], extension: ModuleExtension, overwrite: bool = False
    ) -> None:
        """Use ``extension`` for modules of exactly the class ``module``."""
        if not isinstance(module, type) or not isinstance(extension, ModuleExtension):
            raise InvalidArgument(
                f"Cannot set {extension!r} for {module!r}. Give a module's class, and an instance "
                "of a subclass of eachgrad's ModuleExtension."
            )
        if not overwrite and (module in self._module_extensions or module in self._built_in):
            raise InvalidArgument(
                f"{module.__name__} already has a rule. Pass overwrite=True to replace it."
            )
        self._module_extensions[module] = extension

    def get_subsampling(self) -> Sequence[int] | None:
        return self._subsampling

    @abstractmethod
    def expects_backpropagation_quantities(self) -> bool: ...

    @abstractmethod
    def _compute(self, backward: Backward) -> tuple[Values, Arriving]: ...

    def _run(self, backward: Backward) -> Values:
        values, arriving = self._compute(backward)
        names = {parameter: name for name, parameter in backward.parameters.items()}
        answered = set()
        for call in self._custom_calls(backward):
            rule, module = self._module_extensions[type(call.module)], call.module
            owned = {p: names[t] for p in rule._params if (t := getattr(module, p)) in names}
            for method, name in owned.items():
                if name in answered:
                    raise InvalidArgument(
                        f"{name} is used in several calls, and {type(rule).__name__} sees one at a "
                        "time. Remove that extension: the engine handles reuse without it."
                    )
                answered.add(name)
                values |= ready({name: self._ask(backward, call, method, arriving(call))})
        return values

    def _custom_calls(self, backward: Backward) -> list[ModuleCall]:
        return [call for call in backward.calls if type(call.module) in self._module_extensions]

    def _backpropagate(self, backward: Backward, call: ModuleCall, quantity: Any) -> Any:
        return self._ask(backward, call, "backpropagate", quantity)

    def _ask(self, backward: Backward, call: ModuleCall, method: str, quantity: Any) -> Any:
        rule, grads = self._module_extensions[type(call.module)], self._grads(backward, call)
        call.expose()
        rule.check_hyperparameters_module_extension(self, call.module, *grads)
        with torch.set_grad_enabled(backward.create_graph):
            return getattr(rule, method)(self, call.module, *grads, quantity)

    def _grads(self, backward: Backward, call: ModuleCall) -> list[tuple[Tensor | None, ...]]:
        """``g_inp`` and ``g_out``, from one pass for all the users' modules."""
        if self not in backward.cache:
            keys = [key for c in self._custom_calls(backward) for key in c.inputs + c.outputs]
            edges = list(dict.fromkeys(filter(None, map(backward.edge, keys))))
            grads = backward.gradients_at(edges, backward.create_graph)
            backward.cache[self] = dict(zip(edges, grads, strict=True))

        def gradient(key: Any, shape: Sequence[int]) -> Tensor | None:
            found: Tensor | None = backward.cache[self].get(backward.edge(key))
            return None if found is None else found.reshape(shape)

        sides = [(call.inputs, call.input_shapes), (call.outputs, call.output_shapes)]
        with torch.set_grad_enabled(backward.create_graph):
            return [tuple(map(gradient, keys, shapes)) for keys, shapes in sides]

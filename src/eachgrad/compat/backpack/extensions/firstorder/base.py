"""The base classes of first-order extensions."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack.extensions._pulls import chosen, gradients
from eachgrad.compat.backpack.extensions.backprop_extension import (
    FAIL_ERROR,
    FAIL_SILENT,
    FAIL_WARN,
    Arriving,
    BackpropExtension,
    Values,
)
from eachgrad.compat.backpack.extensions.module_extension import ModuleExtension
from eachgrad.forms import Form

__all__ = ["FirstOrderBackpropExtension", "FirstOrderModuleExtension"]


class FirstOrderModuleExtension(ModuleExtension):
    """A user's rule that needs only the module's inputs, its output and their gradients."""


class FirstOrderBackpropExtension(BackpropExtension):
    """A user's own quantity, which exists only for the modules in ``module_exts``."""

    def __init__(
        self,
        savefield: str,
        module_exts: Mapping[type[nn.Module], ModuleExtension] | None = None,
        fail_mode: str = FAIL_WARN,
        subsampling: Sequence[int] | None = None,
    ) -> None:
        super().__init__(savefield, module_exts, fail_mode, subsampling)

    def expects_backpropagation_quantities(self) -> bool:
        return False

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        for module in (call.module for call in backward.calls if self._fail_mode != FAIL_SILENT):
            if backward.parameters_of(module) and type(module) not in self._module_extensions:
                message = (
                    f"'{self.savefield}' has no rule for {type(module).__name__}, which has "
                    "parameters. Add one with set_module_extension."
                )
                if self._fail_mode == FAIL_ERROR:
                    raise NotImplementedError(message)
                warnings.warn(message, stacklevel=2)
        return {}, lambda call: None


class FromGradients(FirstOrderBackpropExtension):
    """A quantity of the per-sample gradients ``g[n]``, which add up to ``.grad``."""

    _built_in = (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.RNN, nn.LSTM),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    )

    def _quantity(self, form: Form) -> Tensor:
        raise NotImplementedError

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        def value(form: Form, rows: Tensor | slice) -> Tensor:
            with torch.set_grad_enabled(backward.create_graph):
                return self._quantity(form.select(rows))

        forms = gradients(backward).items()
        values: Values = {
            name: partial(value, form, chosen(self._subsampling, form.count))
            for name, form in forms
        }
        return values, lambda call: None

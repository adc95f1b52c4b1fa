"""The base class of a user's own rule for one kind of module."""

from collections.abc import Sequence
from typing import Any

from torch import nn

__all__ = ["ModuleExtension"]


class ModuleExtension:
    """Define one method per name in ``params``: ``(ext, module, g_inp, g_out, backpropagated)``.

    Each reads ``module.input0`` and ``module.output``, and returns its parameter's quantity.
    """

    def __init__(self, params: Sequence[str] | None = None) -> None:
        self._params = list(params or ())
        for name in self._params:
            if not hasattr(self, name):
                raise NotImplementedError(
                    f"{type(self).__name__} lists the parameter '{name}', but has no such method. "
                    f"Define {name}(self, ext, module, g_inp, g_out, backpropagated)."
                )

    def backpropagate(
        self, extension: Any, module: nn.Module, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        """Take a second-order quantity from the output to the input. None leaves it to autograd."""
        return None

    def check_hyperparameters_module_extension(
        self, ext: Any, module: nn.Module, g_inp: Any, g_out: Any
    ) -> None:
        """Raise here if the module has a setting that the methods do not support."""

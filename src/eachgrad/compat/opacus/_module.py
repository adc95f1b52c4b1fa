"""The wrapper that Opacus's code expects around the user's module."""

from typing import Any

from torch import nn

from eachgrad.privacy.loop.recorder import Hook, Recorder


class PrivateModule(nn.Module):
    """Holds the module as ``_module``, as Opacus's GradSampleModule does."""

    accepts_loss_kwargs = False  # Or transformers' Trainer would divide by the batch's token count.

    def __init__(self, module: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self._module = module
        self.training = module.training
        self._forget, self.remove_hooks = Hook(recorder.forget), Hook(recorder.cleanup)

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

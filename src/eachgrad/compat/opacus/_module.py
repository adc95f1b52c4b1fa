"""The wrappers that Opacus's code expects around the user's module."""

from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.errors import InvalidArgument
from eachgrad.gradients import per_sample
from eachgrad.privacy.loop.model_call import ModelCall, with_gradients
from eachgrad.privacy.loop.recorder import Hook, Recorder

_Hook = Hook  # Files from torch.save(model) have this name for it.


class GradSampleModule(nn.Module):
    """``backward()`` leaves each record's own gradient in ``.grad_sample``, shape [N, *parameter].

    Several passes between two calls of ``zero_grad`` leave a list of them. Nothing here is private.
    ``strict`` and ``force_functorch`` change nothing, since every layer is exact.

    >>> model = GradSampleModule(nn.Linear(2, 1), loss_reduction="sum")
    >>> model(torch.eye(2)).sum().backward()
    >>> model.weight.grad_sample.tolist()
    [[[1.0, 0.0]], [[0.0, 1.0]]]
    """

    def __init__(
        self,
        m: nn.Module,
        *,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        strict: bool = True,
        force_functorch: bool = False,
    ) -> None:
        super().__init__()
        if loss_reduction not in ("mean", "sum"):
            raise InvalidArgument(
                f'loss_reduction must be "mean" or "sum", not {loss_reduction!r}.'
            )
        self._module, self.training = m, m.training
        self.batch_first, self.loss_reduction = batch_first, loss_reduction
        self.hooks_enabled = True
        self._forget()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._module(*args, **kwargs)
        is_wanted = self.hooks_enabled and self.training and torch.is_grad_enabled()
        if not (is_wanted and (outputs := with_gradients(output))):
            return output
        call = ModelCall(outputs, 0 if self.batch_first else 1, self._module)
        return call.tapped(output, (args, kwargs), self._keep)

    def _keep(self, call: ModelCall) -> None:
        trained: dict[str, Any] = {n: p for n, p in self.named_parameters() if p.requires_grad}
        records, is_mean = call.rows(), self.loss_reduction == "mean"
        if records and trained:
            with torch.enable_grad():
                losses = call.losses(records, is_mean, trained)
                stacks = per_sample(losses, trained, retain_graph=True).stack()
        else:
            stacks = {name: p.new_zeros(0, *p.shape) for name, p in trained.items()}
        call.cotangents = {}
        for name, stack in stacks.items():
            p, earlier = trained[name], getattr(trained[name], "grad_sample", None)
            before = [earlier] if isinstance(earlier, Tensor) else earlier
            p.grad_sample = stack if before is None else [*before, stack]
            total = (stack.sum(0) / (max(records, 1) if is_mean else 1)).to(p.dtype)
            p.grad = total if p.grad is None else p.grad + total

    def _forget(self) -> None:
        for parameter in self._module.parameters():
            parameter.grad_sample = None  # type: ignore[attr-defined]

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

    def enable_hooks(self) -> None:
        self.hooks_enabled = True

    def disable_hooks(self) -> None:
        self.hooks_enabled = False

    def remove_hooks(self) -> None:
        self.disable_hooks()
        for parameter in self._module.parameters():
            vars(parameter).pop("grad_sample", None)

    def to_standard_module(self) -> nn.Module:
        """Remove the hooks, and return the user's module."""
        self.remove_hooks()
        return self._module


class PrivateModule(GradSampleModule):
    """What ``make_private`` returns. It keeps no ``.grad_sample``: the recorder's hooks act."""

    accepts_loss_kwargs = False  # Or transformers' Trainer would divide by the batch's token count.

    def __init__(self, module: nn.Module, recorder: Recorder, **settings: Any) -> None:
        vars(self).update(_forget=Hook(recorder.forget), remove_hooks=Hook(recorder.cleanup))
        super().__init__(module, **settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def disable_hooks(self) -> None:
        """A pass that ``backward()`` does not reach is left out of the step as it is."""

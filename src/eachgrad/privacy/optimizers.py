"""Handing private gradients, and nothing else, to a torch optimiser."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.mechanism import Clipper


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _held_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The model's parameters that the optimiser holds, frozen or not. It may hold no others."""
    held = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    named: dict[str, Tensor] = {
        name: parameter
        for name, parameter in model.named_parameters()
        if held.pop(id(parameter), None) is not None
    }
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter):
            raise InvalidArgument(
                f"{name} is not initialised yet. Run the model once on made-up input first."
            )
    if held:
        shapes = [tuple(parameter.shape) for parameter in held.values()]
        raise InvalidArgument(
            f"The optimiser holds parameters that are not the model's (shapes {shapes}), so their "
            "gradients would get no clipping or noise. Make them part of the model, and build the "
            "optimiser after any change to the model's layers."
        )
    return named


def trained_parameters(
    model: nn.Module, optimizer: Optimizer, clipper: Clipper | None = None
) -> dict[str, Tensor]:
    held = _held_parameters(model, optimizer)
    found = {name: parameter for name, parameter in held.items() if parameter.requires_grad}
    if not found:
        raise InvalidArgument(
            "The optimiser holds no trainable parameter. Set requires_grad=True on those to train."
        )
    if clipper is not None:
        clipper.check_names(found, held)
    return found


def check_optimizer(optimizer: Optimizer, scheduler: Any = None) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgument(f"optimizer must be a torch optimiser, not {optimizer!r}.")
    if isinstance(optimizer, LBFGS) and optimizer.param_groups[0]["line_search_fn"] is not None:
        raise InvalidArgument(
            "A line search reads the loss, which is not private. Use line_search_fn=None."
        )
    if scheduler is None:
        return
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InvalidArgument(
            "ReduceLROnPlateau needs a metric, and the training loss is not private. "
            "Leave scheduler= out, and step it from callback= with a metric on public data."
        )
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise InvalidArgument(f"scheduler must be a learning-rate scheduler, not {scheduler!r}.")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InvalidArgument("The scheduler drives another optimiser. Build it on this one.")


def set_gradients(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], grads: Mapping[str, Tensor]
) -> None:
    """Give the optimiser exactly these gradients. Whatever else was in ``.grad`` is dropped."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None
    sparse = isinstance(optimizer, SparseAdam)
    for name, grad in grads.items():
        parameters[name].grad = grad.to_sparse(1) if sparse else grad


def step(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        # It sees a loss that does not change, and so stops after one iteration.
        optimizer.step(lambda: torch.zeros(()))
    else:
        optimizer.step()

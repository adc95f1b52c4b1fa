"""Checking what users pass to the engine."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from eachgrad.errors import EachgradError, InvalidArgument

Parameters: TypeAlias = nn.Module | Mapping[str, Tensor]


def trainable_parameters(model: Parameters) -> dict[str, Tensor]:
    if not isinstance(model, (nn.Module, Mapping)):
        raise InvalidArgument(
            f"model is a {type(model).__name__}. Pass a torch.nn.Module, or a mapping from names "
            "to tensors such as dict(model.named_parameters())."
        )
    named = model.named_parameters() if isinstance(model, nn.Module) else model.items()
    names: dict[int, str] = {}
    parameters: dict[str, Tensor] = {}
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(f"'{name}' is a {type(tensor).__name__}. Give only tensors.")
        if not tensor.requires_grad:
            continue
        if tensor.is_complex():
            raise EachgradError(
                f"'{name}' is complex, and eachgrad handles real parameters only. Store it with "
                "torch.view_as_real, and call torch.view_as_complex in the forward pass."
            )
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else str(tensor.layout)
            raise EachgradError(
                f"'{name}' is a {kind} tensor, and eachgrad handles dense parameters only. Store "
                "its values in a dense one, and build the tensor from them in the forward pass."
            )
        if names.setdefault(id(tensor), name) != name:
            raise InvalidArgument(
                f"'{names[id(tensor)]}' and '{name}' are the same tensor, so norms would count it "
                "twice. List a tied parameter once, as named_parameters() does."
            )
        parameters[name] = tensor
    if not parameters:
        raise InvalidArgument(
            "The model has no trainable parameters. Call requires_grad_(True) on those whose "
            "gradients you want."
        )
    return parameters


def check_losses(losses: Any) -> None:
    if not isinstance(losses, Tensor):
        raise InvalidArgument(f"losses is a {type(losses).__name__}. Pass a tensor of shape [N].")
    if losses.dim() == 0:
        raise InvalidArgument(
            "losses is a scalar, so the samples have already been added up. Compute one loss per "
            'sample, with reduction="none".'
        )
    if losses.dim() > 1:
        raise InvalidArgument(
            f"losses has shape {list(losses.shape)}, but must have one value per sample, shape "
            "[N]. Reduce the other dimensions first, as in losses.flatten(1).mean(1)."
        )
    if not losses.requires_grad:
        raise InvalidArgument(
            "losses has no autograd graph. Compute it from the model's trainable parameters, "
            "outside torch.no_grad() and without detach()."
        )
    if losses.is_complex():
        raise InvalidArgument("losses is complex. Pass real losses, such as losses.abs().")


def is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0
    return isinstance(value, Real) and not isinstance(value, bool)


def check_bound(max_norm: Any) -> float:
    if not is_scalar(max_norm) or not 0 < float(max_norm) < math.inf:
        raise InvalidArgument(f"max_norm is {max_norm!r}. Give a positive, finite number.")
    return float(max_norm)


def check_names(argument: str, given: Any, names: Collection[str], *, complete: bool) -> None:
    if not isinstance(given, Mapping):
        raise InvalidArgument(
            f"{argument} is a {type(given).__name__}. Pass a mapping from parameter names to "
            "tensors, keyed as named_parameters() keys them."
        )
    for name in given:
        if name not in names:
            raise InvalidArgument(
                f"{argument} has the key {name!r}, which names no trainable parameter. Use the "
                f"keys of named_parameters(), such as {next(iter(names))!r}."
            )
    if complete and (missing := [name for name in names if name not in given]):
        raise InvalidArgument(
            f"{argument} has no entry for '{missing[0]}'. Give one for each trainable parameter."
        )


def check_shape(argument: str, tensor: Any, shape: tuple[int, ...], meaning: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
        raise InvalidArgument(
            f"{argument} {found}. Give a tensor of shape {list(shape)}, {meaning}."
        )


def check_direction(
    given: Any, parameters: Mapping[str, Tensor], argument: str = "direction"
) -> None:
    check_names(argument, given, parameters, complete=True)
    for name, parameter in parameters.items():
        check_shape(f"{argument}['{name}']", given[name], parameter.shape, "like the parameter")


def check_masks(keep: Any, parameters: Mapping[str, Tensor]) -> None:
    check_names("keep", keep, parameters, complete=False)
    for name, mask in keep.items():
        check_shape(f"keep['{name}']", mask, parameters[name].shape, "like the parameter")
        if mask.dtype != torch.bool:
            raise InvalidArgument(f"keep['{name}'] is {mask.dtype}. Give a mask of torch.bool.")

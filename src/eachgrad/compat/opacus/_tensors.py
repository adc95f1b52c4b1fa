"""Finding the tensors in a model's arguments and outputs, and the records in each."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses, where ``function`` changes a tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    mapped = {key: map_tensors(function, item) for key, item in fields.items()}
    changed = {key: item for key, item in mapped.items() if item is not fields[key]}
    rebuilt: Any = copy.copy(value) if changed else value
    for key, item in changed.items():
        if isinstance(value, Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def distinct_tensors(value: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), value)
    return list(found.values())


def record_dim(tensor: Tensor, batch_dim: int) -> int:
    """A vector has its records on dimension 0, whatever ``batch_first`` says."""
    return min(batch_dim, tensor.ndim - 1)

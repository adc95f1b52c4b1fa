"""Finding the values in records, batches and outputs, whatever holds them."""

import copy
from collections.abc import Callable, MutableMapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None))


class Opaque:
    """A leaf, whatever its attributes hold."""


_OPAQUE = (Opaque, type, ModuleType, FunctionType, MethodType, Enum, nn.Module)
_DEEPEST = 8  # Objects may refer to each other.


def is_plain_list(value: Any) -> bool:
    """Whether this is a list of numbers or text, such as token ids. It counts as one value."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and isinstance(value[0], _SCALARS)
        and not hasattr(value, "_fields")
        and len({*map(type, value)}) == 1
    )


def mapped(
    function: Callable[[Any], Any], value: Any, copies: bool = False, depth: int = _DEEPEST
) -> Any:
    """Apply ``function`` to each leaf, and copy the containers in which it changes one, or all.

    Sequences, mappings and the attributes of other objects are containers.
    """
    if isinstance(value, (Tensor, np.ndarray, *_SCALARS)) or is_plain_list(value) or not depth:
        return function(value)
    if isinstance(value, list | tuple):
        items = [mapped(function, item, copies, depth - 1) for item in value]
        if not copies and all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    is_mapping = isinstance(value, MutableMapping)
    fields = dict(value.items()) if is_mapping else _attributes(value)
    if fields is None:
        return function(value)
    items = [mapped(function, item, copies, depth - 1) for item in fields.values()]
    changed = {
        key: new for (key, old), new in zip(fields.items(), items, strict=True) if new is not old
    }
    rebuilt = copy.copy(value) if changed or copies else value
    for key, item in changed.items():
        if is_mapping:
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def _attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, _OPAQUE):
        return None
    slots = [name for name in getattr(value, "__slots__", ()) if not name.startswith("__")]
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found | getattr(value, "__dict__", {}) or None


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return mapped(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]

"""Values that some other record could hold, far enough out to set off any threshold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eachgrad.privacy.containers import is_plain_list, mapped

_FAR = 1e4


def high(x: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return torch.ones_like(x)
    if x.is_floating_point() or x.is_complex():
        return ((x.abs() + 1) * _FAR).clamp(max=torch.finfo(x.dtype).max).to(x.dtype)
    return (2 * x.long().abs() + 1).clamp(max=torch.iinfo(x.dtype).max).to(x.dtype)


def low(x: Tensor) -> Tensor:
    return -high(x) if x.is_floating_point() or x.is_complex() else torch.zeros_like(x)


def invalid(x: Tensor) -> Tensor:
    """NaN shows through any factor, however small. Integers have none, so they go low."""
    return x * torch.nan if x.is_floating_point() or x.is_complex() else low(x)


Extreme = Callable[[Tensor], Tensor]


def copied(record: Any) -> Any:
    """The user's code may change a record in place."""
    return mapped(_copy, record, copies=True)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf


def taken_to(extreme: Extreme, record: Any, *, integers: bool, tensors: bool = True) -> Any:
    """A record of the same shapes, whose numbers are extreme."""
    return mapped(partial(_changed, extreme, integers, tensors), record, copies=True)


def holds_python_numbers(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf[0] if is_plain_list(leaf) else leaf, int | float | np.number)


def _changed(extreme: Extreme, integers: bool, tensors: bool, leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and tensors and leaf.layout is torch.strided:
        is_wanted = integers or leaf.is_floating_point() or leaf.is_complex()
        return extreme(leaf.detach()) if is_wanted else leaf
    if not holds_python_numbers(leaf):
        return leaf
    array = np.array(leaf, order="C")
    if array.dtype.kind not in ("biufc" if integers else "fc") or not array.dtype.isnative:
        return leaf
    changed = extreme(torch.from_numpy(array)).numpy()
    if isinstance(leaf, np.ndarray | np.generic):
        return changed if isinstance(leaf, np.ndarray) else changed[()]
    return type(leaf)(changed.tolist())

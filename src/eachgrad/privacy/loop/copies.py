"""The loop's own ``x.to(device)``, without the wait that torch would put after it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.kernels.waiting import wait_for
from eachgrad.privacy.containers import tensors_in
from eachgrad.privacy.data.transfer import can_pin
from eachgrad.privacy.flow.shadows import is_followable


class Copies:
    """A copy reads its source later. So a loop that uses the source again waits then instead."""

    def __init__(self) -> None:
        self._under_way: WeakKeyDictionary[Any, torch.device] = WeakKeyDictionary()  # By storage.

    def keywords(
        self, func: Any, args: Any, kwargs: dict[str, Any], is_safe: Callable[[], bool]
    ) -> dict[str, Any]:
        """The keywords for this call: if it copies from pinned memory, it will not block."""
        device = _destination(func, args, kwargs)
        if device is None or not can_pin(device):
            self._wait_for(args, kwargs)
            return kwargs
        with internals.no_function_modes(), internals.no_dispatch_modes():
            if not (_is_on_host(args[0]) and args[0].is_pinned() and is_safe()):
                return kwargs
            self._under_way[args[0].untyped_storage()] = device
        return {"non_blocking": True} | kwargs

    def _wait_for(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._under_way:
            return
        with internals.no_function_modes():
            for source in filter(_is_on_host, tensors_in((args, kwargs))):
                device = self._under_way.pop(source.untyped_storage(), None)
                if device is not None:
                    wait_for(device)


def _is_on_host(tensor: Tensor) -> bool:
    is_wrapper = internals.functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.is_cpu and is_followable(tensor) and not is_wrapper


def _destination(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    if len(args) > 2 or (func is not Tensor.to and func is not Tensor.cuda):
        return None
    given = args[1] if len(args) == 2 else kwargs.get("device")
    if func is Tensor.cuda and not isinstance(given, str | torch.device):
        return torch.device("cuda" if given is None else f"cuda:{given}")
    return torch.device(given) if isinstance(given, str | int | torch.device) else None

"""State dicts of whole tensors, for files that one process can read."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from eachgrad.internals import tree_map_only
from eachgrad.parallel.dtensor import Spread, gathered

_SCALARS = {"step", "mu_product", "eta", "mu"}  # torch's optimisers keep these as plain tensors


@contextmanager
def whole_states(parts: Iterable[object]) -> Iterator[None]:
    """Let sharded modules and their optimisers give and take whole tensors. It is collective."""
    with ExitStack() as hooks, torch.no_grad():
        for part in parts:
            if isinstance(part, nn.Module):
                hooks.enter_context(part.register_state_dict_post_hook(_gather_module))
                hooks.enter_context(part.register_load_state_dict_pre_hook(_spread_module))
            elif isinstance(part, Optimizer):
                hooks.enter_context(part.register_state_dict_post_hook(_gather_optimizer))
                hooks.enter_context(part.register_load_state_dict_pre_hook(_spread_optimizer))
        yield


def _spread_like(x: Tensor, parameter: DTensor) -> Tensor:
    spread = Spread.of(parameter)
    if x.shape != parameter.shape:
        spread = Spread(spread.mesh, (Replicate(),) * spread.mesh.ndim, tuple(x.shape))
    return spread.wrap(spread.own_part(x).to(parameter.device, copy=True))


def _on_host(x: DTensor) -> Tensor:
    """One at a time, since a device may not hold them all. A view would save its padding."""
    return gathered(x).to("cpu", copy=True)


def _gather_module(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    state.update(tree_map_only(DTensor, _on_host, dict(state)))


def _spread_module(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if isinstance(parameter, DTensor) and isinstance(state.get(name), Tensor):
            state[name] = _spread_like(state[name], parameter)


def _gather_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return state | {"state": tree_map_only(DTensor, _on_host, state["state"])}


def _spread_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    keys = (key for group in state["param_groups"] for key in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    entries = dict(state["state"])
    for key, parameter in zip(keys, parameters, strict=False):
        if isinstance(parameter, DTensor) and key in entries:
            entries[key] = {
                name: _spread_like(value, parameter)
                if isinstance(value, Tensor) and name not in _SCALARS
                else value
                for name, value in entries[key].items()
            }
    return state | {"state": entries}

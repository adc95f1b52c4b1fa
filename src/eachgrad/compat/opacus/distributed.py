"""Opacus's wrapper for a model that several processes train."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.graph.walk import has_process_group
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.processes.joining import join

__all__ = ["DifferentiallyPrivateDistributedDataParallel"]


class DifferentiallyPrivateDistributedDataParallel(nn.Module):
    """Tells ``make_private`` that all ranks make one run. The first rank's weights are used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        require_process_group(type(self).__name__)
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), 0)
        self.module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def require_process_group(needed_by: str) -> None:
    if not has_process_group():
        raise InvalidArgument(
            f"{needed_by} is for several processes. Call torch.distributed.init_process_group() "
            "first."
        )


def _is_opacuss(module: nn.Module) -> bool:
    """By name, to cover Opacus's own class without importing it."""
    name = DifferentiallyPrivateDistributedDataParallel.__name__
    return any(kind.__name__ == name for kind in type(module).__mro__)


def is_distributed(module: nn.Module) -> bool:
    arguments.instance("module", module, nn.Module)
    return any(isinstance(m, DistributedDataParallel) or _is_opacuss(m) for m in module.modules())


def processes_of(module: nn.Module) -> Processes:
    """As in Opacus, a wrapper makes the run a shared one. Without it, each process has its own."""
    for layer in module.modules():
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if kinds & {"DataParallel", "FSDPModule", "FullyShardedDataParallel"}:
            raise InvalidArgument(
                f"The Opacus drop-in cannot train a {type(layer).__name__}. Use "
                "DistributedDataParallel; or for a fully_shard model, eachgrad.PrivateTrainer."
            )
    if not is_distributed(module):
        return Processes(module)
    require_process_group("The module's wrapper")
    return join(module.get_submodule("module") if _is_opacuss(module) else module, True)

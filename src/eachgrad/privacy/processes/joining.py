"""Choosing the ``Processes`` that suit a model and the state of ``torch.distributed``."""

import os
from typing import Any

from torch import nn

from eachgrad.errors import InvalidArgument
from eachgrad.graph.walk import has_process_group
from eachgrad.privacy.processes import Processes


def join(model: nn.Module, distributed: Any) -> Processes:
    if not has_process_group():
        if not isinstance(distributed, bool):
            raise InvalidArgument(
                f"distributed must be True, False or a process group, not {distributed!r}."
            )
        if distributed and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InvalidArgument(
                "This is one of several processes (WORLD_SIZE is set), but torch.distributed is "
                "not initialised, so each would spend the whole privacy budget by itself. Call "
                "torch.distributed.init_process_group() first, or pass distributed=False."
            )
        return Processes(model)
    # DTensor takes a second to import.
    from eachgrad.parallel.fsdp.units import is_fully_sharded
    from eachgrad.privacy.processes.fully_sharded import FullyShardedProcesses
    from eachgrad.privacy.processes.several import SeveralProcesses

    return (FullyShardedProcesses if is_fully_sharded(model) else SeveralProcesses)(
        model, distributed
    )

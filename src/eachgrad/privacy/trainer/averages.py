"""Averages of the weights: torch's ``AveragedModel``, and diffusers' ``EMAModel`` made like it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from eachgrad.errors import InvalidArgument
from eachgrad.privacy.flow.shadows import is_followable
from eachgrad.privacy.optimizers import parameters_of

PREFIX = "module."  # In an average's state, before the name of each of the model's parameters.


class DiffusersAverage:
    def __init__(self, ema: Any, model: nn.Module, optimizer: Optimizer) -> None:
        if not all(map(is_followable, ema.shadow_params)):
            raise InvalidArgument(
                "An EMAModel cannot save a sharded model's weights. Use torch's AveragedModel, "
                "with multi_avg_fn=get_ema_multi_avg_fn(decay)."
            )
        self._ema, self._parameters = ema, _averaged(ema.shadow_params, model, optimizer)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._keys = [PREFIX + names[id(parameter)] for parameter in self._parameters]

    def update_parameters(self, model: nn.Module) -> None:
        self._ema.step(self._parameters)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(self._ema.state_dict())
        return dict(zip(self._keys, state.pop("shadow_params"), strict=True)) | state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Its own would leave the weights on the file's device, and take any shapes."""
        for key, shadow in zip(self._keys, self._ema.shadow_params, strict=True):
            shadow.copy_(state[key].view(shadow.shape))
        settings = {key: value for key, value in state.items() if not key.startswith(PREFIX)}
        self._ema.load_state_dict(settings | {"min_decay": float(settings["min_decay"])})


def average_of(
    average: Any, model: nn.Module, optimizer: Optimizer
) -> AveragedModel | DiffusersAverage | None:
    if average is None or isinstance(average, AveragedModel):
        return average
    if not (hasattr(average, "shadow_params") and hasattr(average, "step")):
        raise InvalidArgument(
            f"average must be torch's AveragedModel or diffusers' EMAModel, not a "
            f"{type(average).__name__}."
        )
    return DiffusersAverage(average, model, optimizer)


def _averaged(shadows: list[Tensor], model: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    """An EMAModel keeps copies, but not what they are copies of. A wrong list would spoil it."""
    lists: list[list[Tensor]] = [list(module.parameters()) for module in model.modules()]
    lists.append(list(parameters_of(optimizer)))
    lists += [[parameter for parameter in some if parameter.requires_grad] for some in lists]
    shapes = [shadow.shape for shadow in shadows]
    fitting = {tuple(map(id, some)): some for some in lists if [p.shape for p in some] == shapes}
    found = list(fitting.values())
    if len(found) > 1:
        found = [some for some in found if all(map(_is_copy, shadows, some))]
    if len(found) != 1:
        raise InvalidArgument(
            "Cannot tell which parameters the EMAModel averages. Build it just before the trainer, "
            "from model.parameters(), or from the trainable ones among them."
        )
    return found[0]


def _is_copy(shadow: Tensor, parameter: Tensor) -> bool:
    return torch.equal(shadow, parameter.to(shadow))

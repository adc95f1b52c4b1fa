"""What ``fully_shard`` has done to a model. This is the one place that reads FSDP2's own state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.utils import _apply_to_tensors

from eachgrad.errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class Weight:
    parameter: DTensor
    dtype: torch.dtype  # The one that the model computes in.

    @property
    def local(self) -> Tensor:
        return self.parameter._local_tensor.detach()

    @property
    def dim(self) -> int:
        placement = self.parameter.placements[-1]
        assert isinstance(placement, Shard)
        return placement.dim


@dataclass(frozen=True, eq=False)
class Unit:
    """One call of ``fully_shard``: weights that are gathered together."""

    modules: tuple[nn.Module, ...]
    weights: list[Weight]
    policy: MixedPrecisionPolicy
    reshards: bool
    state: Any

    def hook_places(self) -> Iterator[tuple[dict[int, Any], int, bool]]:
        """Each of FSDP's hooks: its table, its key, and whether it runs before the forward pass."""
        before = [id(module._forward_pre_hooks) for module in self.modules]
        handles = {self.state._pre_forward_hook_handle, self.state._post_forward_hook_handle}
        for handle in (one for some in handles for one in getattr(some, "handles", [some])):
            table = handle.hooks_dict_ref()
            yield table, handle.id, id(table) in before


def is_fully_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def reshard(model: nn.Module) -> None:
    """After an evaluation, FSDP leaves whole copies in place of some parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def units_of(model: nn.Module) -> list[Unit]:
    """The model must be resharded."""
    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    inner = {id(child) for module in sharded for child in module.modules() if child is not module}
    units = []
    for state in dict.fromkeys(module._get_fsdp_state() for module in sharded):
        groups, policy = _groups(state), state._mp_policy
        if any(isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups):
            raise InvalidArgument(
                "The trainer keeps shards where the model computes, so it cannot follow a "
                "CPUOffloadPolicy. Call fully_shard without offload_policy."
            )
        places = [own._module_info for group in groups for own in group.fsdp_params]
        weights = [_weight(at.module._parameters[at.param_name], policy) for at in places]
        reshards = any(group.post_forward_mesh_info is not None for group in groups)
        stays_whole = state._auto_reshard_after_forward and id(state._modules[0]) not in inner
        units.append(Unit(state._modules, weights, policy, reshards and not stays_whole, state))
    return units


def _groups(state: Any) -> list[Any]:
    """Earlier releases of torch have at most one."""
    return list(
        getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    )


def _weight(parameter: DTensor, policy: MixedPrecisionPolicy) -> Weight:
    narrows = policy.param_dtype is not None and parameter.is_floating_point()
    return Weight(parameter, (narrows and policy.param_dtype) or parameter.dtype)


def mesh_of(model: nn.Module) -> DeviceMesh:
    """The one mesh of all its weights, whose last dimension shards them. Anything else raises."""
    units, meshes = units_of(model), []
    managed = {id(weight.parameter) for unit in units for weight in unit.weights}
    held = [own for unit in units for group in _groups(unit.state) for own in group.fsdp_params]
    # FSDP refuses this in its own first pass, and until then has untied the layers.
    if len({getattr(own, "_orig_param_uid", id(own)) for own in held}) < len(held):
        raise InvalidArgument(
            "Two calls of fully_shard hold the same parameter. Put the layers that share it in "
            "one, as in fully_shard([embedding, head]), or leave both to the root."
        )
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            continue
        meshes.append(parameter.device_mesh)
        kinds = [type(placement) for placement in parameter.placements]
        is_usual = kinds in ([Shard], [Replicate, Shard]) and meshes[-1] == meshes[0]
        if not (is_usual and id(parameter) in managed):
            raise InvalidArgument(
                f"{name} is placed as {parameter.placements} on {parameter.device_mesh}. The "
                "trainer takes fully_shard on one mesh, with or without HSDP's replicas, and no "
                "tensor or expert parallelism beside it. Pass the root module as model."
            )
        if parameter.is_meta or type(parameter._local_tensor) not in (Tensor, nn.Parameter):
            raise InvalidArgument(
                f"{name} holds no plain values: it is on the meta device, or quantised. Give it "
                "ordinary ones before you build the trainer."
            )
    if not meshes:
        raise InvalidArgument("fully_shard holds none of the model's parameters. Leave it out.")
    return meshes[0]


def apply_to_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Through the containers that FSDP2 itself looks into."""
    return _apply_to_tensors(function, value)

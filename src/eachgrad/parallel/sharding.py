"""Splitting a model across the ranks of a device mesh."""

from typing import Literal, TypeVar, get_args

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.parallel.collectives import take
from eachgrad.parallel.dtensor import Spread
from eachgrad.parallel.forward import ShardedForward
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Ranks, digest

Split = Literal["out_channels", "in_channels", "height"]
Model = TypeVar("Model", bound=nn.Module)

_HEIGHT = 2  # the first spatial dimension


def shard(
    module: Model, mesh: DeviceMesh, split: Split = "out_channels", *, check_inputs: bool = True
) -> Model:
    """Split ``module`` across the ranks of a one-dimensional mesh, in place, and return it.

    Call it on every rank, before making the optimiser. The first rank's weights are used. The
    module then takes whole tensors or DTensors and returns DTensors, with the outputs and
    gradients that one process would have.

    Args:
        split: ``"out_channels"`` and ``"in_channels"`` split the weights of convolutions and
            GroupNorms, and make every parameter a DTensor. ``"height"`` leaves the parameters
            whole and splits activations along dimension 2, the first spatial one.
        check_inputs: whether each call first checks that all ranks were given the same batch, and
            has them draw the first rank's random numbers. It costs one small all-reduce, and the
            host waits for it.
    """
    _check_arguments(module, mesh, split)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    devices = (t.device for t in tensors.values() if t.device.type == mesh.device_type)
    ranks = Ranks(mesh, device=next(devices, None))
    outline = [(name, t.shape, t.dtype, t.requires_grad) for name, t in tensors.items()]
    (others,) = ranks.dissenters([digest((split, check_inputs, outline))])
    if others:
        raise InvalidArgument(
            f"shard: ranks {others} gave another model or split than rank 0. "
            "Build the same model on every rank."
        )
    partitions = {} if split == "height" else _weight_partitions(module, ranks, split)
    for tensor in tensors.values():
        ranks.copy_first(tensor)
    if split != "height":
        _distribute_parameters(module, ranks, partitions)
    has_layers = any(map(_is_layer, module.modules()))
    for name, child in module.named_modules():
        if split == "height":
            splits_input = _is_layer(child) or (child is module and not has_layers)
            input_dim = _HEIGHT if splits_input else None
        else:
            input_dim = 1 if isinstance(child, nn.GroupNorm) else None
        if input_dim or child is module or next(child.parameters(), None) is not None:
            place = name or type(child).__name__
            earlier = vars(child).get("forward")
            child.forward = ShardedForward(child, place, ranks, input_dim, check_inputs, earlier)
    return module


def sharded_across(module: nn.Module) -> list[Ranks]:
    """The ranks across which `shard` has split any part of ``module``."""
    forwards = (vars(child).get("forward") for child in module.modules())
    return list(dict.fromkeys(f.ranks for f in forwards if isinstance(f, ShardedForward)))


def _is_convolution(module: nn.Module) -> bool:
    """A stock convolution, or another package's layer with an ``[out, in, *kernel]`` weight."""
    if isinstance(module, internals.ConvBase):
        return True
    weight = internals.own_parameters(module).get("weight")
    return weight is not None and weight.ndim in (3, 4, 5) and not isinstance(module, nn.LayerNorm)


def _is_layer(module: nn.Module) -> bool:
    return _is_convolution(module) or isinstance(module, nn.GroupNorm)


def _weight_partitions(module: nn.Module, ranks: Ranks, split: Split) -> dict[int, Partition]:
    """How to split each parameter, by its id. Layers too narrow for it stay whole."""
    partitions: dict[int, Partition] = {}
    narrow: list[tuple[str, Partition]] = []
    for name, layer in module.named_modules():
        weight = internals.own_parameters(layer).get("weight")
        if not _is_layer(layer) or weight is None:
            continue
        dim = 0
        if _is_convolution(layer):
            dim = int((split == "in_channels") != getattr(layer, "transposed", False))
        partition = Partition.chunked(ranks, dim, weight.shape[dim])
        if not partition.narrowest:
            narrow.append((name or type(layer).__name__, partition))
            continue
        partitions.setdefault(id(weight), partition)
        bias = internals.own_parameters(layer).get("bias")
        if bias is not None and bias.ndim == 1 and Partition.chunked(ranks, 0, len(bias)).narrowest:
            partitions.setdefault(id(bias), Partition.chunked(ranks, 0, len(bias)))
    if narrow and not partitions:
        place, partition = narrow[0]
        raise InvalidArgument(
            f"shard: splitting {place} by {split} leaves an empty shard: its {partition.size} "
            f"channels fall to the ranks as {[stop - start for start, stop in partition.spans]}. "
            "Use fewer ranks or another split."
        )
    if not partitions and not any(isinstance(layer, nn.GroupNorm) for layer in module.modules()):
        raise InvalidArgument(
            f"shard: {type(module).__name__} has no convolution or GroupNorm whose weight is a "
            f"plain parameter, so there is nothing to split by {split}. Use split='height'."
        )
    return partitions


def _distribute_parameters(
    module: nn.Module, ranks: Ranks, partitions: dict[int, Partition]
) -> None:
    """Whole parameters become DTensors too, since fused optimisers cannot mix the two kinds."""
    originals = list(module.parameters())
    replacements = {}
    for original in originals:
        partition, local = partitions.get(id(original)), original.detach()
        placement = Replicate() if partition is None else Shard(partition.dim)
        spread = Spread(ranks.mesh, (placement,), tuple(original.shape))
        value = spread.wrap(local if partition is None else take(local, partition))
        replacements[id(original)] = nn.Parameter(value, original.requires_grad)
    for child in module.modules():
        for name, parameter in internals.own_parameters(child).items():
            if parameter is not None:
                internals.own_parameters(child)[name] = replacements[id(parameter)]


def _check_arguments(module: nn.Module, mesh: DeviceMesh, split: Split) -> None:
    if not isinstance(module, nn.Module):
        raise InvalidArgument(f"shard: module must be an nn.Module, not {type(module).__name__}.")
    if split not in get_args(Split):
        raise InvalidArgument(f"shard: split must be one of {get_args(Split)}, not {split!r}.")
    if not isinstance(mesh, DeviceMesh):
        raise InvalidArgument(
            f"shard: mesh must be a DeviceMesh, not {type(mesh).__name__}. Make one with "
            "torch.distributed.device_mesh.init_device_mesh('cpu', (world_size,))."
        )
    if mesh.ndim != 1 or mesh.get_coordinate() is None:
        raise InvalidArgument(
            f"shard: mesh must have one dimension and include this rank, but it is {mesh}. "
            "Pick a dimension by its name, as in mesh['model']."
        )
    if sharded_across(module) or any(isinstance(p, DTensor) for p in module.parameters()):
        raise InvalidArgument(
            "shard: the module is sharded already. Shard a model once, as a whole."
        )
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    for name, child in module.named_modules():
        if isinstance(child, wrappers) or type(child).__module__.startswith(
            ("torch.jit", "torch._")
        ):
            raise InvalidArgument(
                f"shard: {name or 'the module'} is a {type(child).__name__}, which cannot be "
                "split. Shard the plain module."
            )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.device.type != mesh.device_type:
            raise InvalidArgument(
                f"shard: {name} has no values on the mesh's device, {mesh.device_type}. "
                "Initialise the model and move it there first."
            )

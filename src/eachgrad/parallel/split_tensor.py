"""The tensor that a sharded model's code sees: it has the whole shape, and holds one slice.

Every torch function on it goes to a rule, which computes on plain local tensors, so the autograd
graph holds only those. A function without a rule runs on the gathered tensor, with a warning.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from eachgrad import internals
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.internals import tree_leaves, tree_map_only
from eachgrad.parallel.collectives import exchange, fork, gather, take
from eachgrad.parallel.dtensor import Spread, from_local, settled, to_local
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Holdings, Ranks, resized

ShardedRule = TypeVar("ShardedRule", bound=Callable[..., Any])
TorchFunction = Callable[..., Any]

_RULES: dict[str | TorchFunction, tuple[TorchFunction, inspect.Signature]] = {}


class GatherWarning(UserWarning):
    """An operation has no sharded form, so every rank ran it on the whole tensor."""


def rule(*operations: str | TorchFunction) -> Callable[[ShardedRule], ShardedRule]:
    """Register ``handler(operation, *its arguments)`` for torch functions, or for their names.

    It may return NotImplemented to have them gathered, as do arguments that it does not take.
    """

    def register(handler: ShardedRule) -> ShardedRule:
        _RULES.update(dict.fromkeys(operations, (handler, inspect.signature(handler))))
        return handler

    return register


@dataclass
class _Copy:
    """A copy that stands in for a view, and so does not share later writes as the view would."""

    operation: str
    tensor: "weakref.ref[Tensor]"
    witness: Tensor  # shares the copy's version counter, but not its memory
    version: int


class SplitTensor(Tensor):
    _local: Tensor
    _copies: list[_Copy]  # shared with its local views
    partition: Partition

    @staticmethod
    def __new__(
        cls, local: Tensor, partition: Partition, view_of: "SplitTensor | None" = None
    ) -> Self:
        self: Self = internals.wrapper_tensor(
            cls,
            resized(local.shape, partition.dim, partition.size),
            dtype=local.dtype,
            device=local.device,
            # Never differentiated, but it brings a custom Function to __torch_dispatch__.
            requires_grad=local.requires_grad,
        )
        self._local, self.partition = local, partition
        self._copies = [] if view_of is None else view_of._copies
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        start, stop = self.partition.own
        place = f"{start}:{stop} of dimension {self.partition.dim}"
        return f"SplitTensor(shape={list(self.shape)}, holding {place}: {self._local})"

    @property
    def local(self) -> Tensor:
        # Only a custom Function's forward, and inference mode, turn forward-mode gradients off.
        in_function = not (internals.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
        if in_function and self._local.requires_grad:
            raise _unseen("A custom autograd.Function")
        for copy in self._copies:
            if internals.version(copy.witness) != copy.version:
                raise _lost_write(copy)
        return self._local

    def writable(self) -> Tensor:
        for copy in self._copies:
            if copy.tensor() is not None:
                raise _lost_write(copy)
        return self.local

    def stands_for_view(self, copy: Tensor, operation: str) -> None:
        """Refuse, from now on, any write that a true view would have passed on."""
        witness = copy.detach()
        witness.data = copy.new_empty(0)
        self._copies.append(_Copy(operation, weakref.ref(copy), witness, internals.version(copy)))

    def full_tensor(self) -> Tensor:
        """Gather the whole tensor, as `DTensor.full_tensor` does."""
        return gather(self.local, self.partition)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in _SHAPE_QUERIES:
            with internals.no_subclass_functions():
                return func(*args, **kwargs)
        if name in _REFUSED:
            raise _unseen(name)
        if any(isinstance(leaf, DTensor) for leaf in tree_leaves((args, kwargs))):
            ranks = split_among(args, kwargs)[0].partition.ranks
            args, kwargs = tree_map_only(DTensor, lambda x: enter(x, ranks), (args, kwargs))
        handler, signature = _RULES.get(func) or _RULES.get(name) or (None, None)
        if handler and signature and kwargs.get("out") is None:
            try:
                signature.bind(func, *args, **kwargs)
            except TypeError:
                return _gathered_call(func, args, kwargs)
            if (result := handler(func, *args, **kwargs)) is not NotImplemented:
                return result
        return _gathered_call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _unseen(f"A custom autograd.Function, or compiled code that calls {func},")


_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
# These attach to a tensor's place in the graph or change its shape, which a copy cannot pass on.
_REFUSED = {
    *("grad", "backward", "register_hook", "retain_grad", "requires_grad_", "detach_", "set_"),
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "resize_as_", "as_strided_"),
}


def name_of(func: TorchFunction) -> str:
    """The name of a torch function, method or property. Other packages' get their module too."""
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute: str = getattr(descriptor, "fget", descriptor).__name__
        return attribute if name == "__get__" else "set_"
    module = getattr(func, "__module__", None) or "torch"
    own = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
    return name if own else f"{module}.{name}"


def split_among(*values: Any) -> list[SplitTensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, SplitTensor)]


def whole(x: Tensor, operation: str) -> Tensor:
    """Gather ``x`` if it is split, and say which operation made that necessary."""
    if not isinstance(x, SplitTensor):
        return x
    warnings.warn(
        f"{operation} cannot run on a tensor of shape {list(x.shape)} that is split along "
        f"dimension {x.partition.dim}, so every rank gathers all of it. The result is exact, "
        "but saves no memory or time.",
        GatherWarning,
        stacklevel=2,
    )
    return x.full_tensor()


def part(x: Tensor, partition: Partition, dim: int | None, operation: str) -> Tensor:
    """What this rank needs of an operand: its slice of ``dim`` under ``partition``, or all."""
    if isinstance(x, SplitTensor) and x.partition.dim == dim:
        return fetch(x, partition.holdings)
    x = whole(x, operation)
    return fork(x, partition.ranks) if dim is None else take(x, partition.moved(dim))


def fetch(x: SplitTensor, wanted: Holdings) -> Tensor:
    partition = x.partition
    return exchange(x.local, partition.ranks, partition.dim, partition.holdings, wanted)


def enter(x: DTensor, ranks: Ranks) -> Tensor:
    """A DTensor as the model's code sees it: split, or whole."""
    if x.device_mesh != ranks.mesh:
        raise InvalidArgument(
            f"A DTensor on {x.device_mesh} reached a model that is sharded on {ranks.mesh}. "
            "Use one mesh for both, or pass x.full_tensor()."
        )
    x = settled(x, "A sharded model's input")
    local, (placement,) = to_local(x), x.placements
    if not isinstance(placement, Shard):
        return local
    given = Partition.chunked(ranks, placement.dim, x.shape[placement.dim])
    if given.narrowest:
        return SplitTensor(local, given)
    partition = Partition.usual(ranks, given.dim, given.size).resized(given.size, "A DTensor input")
    return SplitTensor(
        exchange(local, ranks, given.dim, given.holdings, partition.holdings), partition
    )


def leave(x: Tensor, ranks: Ranks) -> Tensor:
    """A DTensor: sharded if ``x`` is split, unless DTensor's chunks would leave a rank empty."""
    if isinstance(x, DTensor):
        return x
    if isinstance(x, SplitTensor):
        chunked = Partition.chunked(ranks, x.partition.dim, x.partition.size)
        if chunked.narrowest:
            spread = Spread(ranks.mesh, (Shard(chunked.dim),), tuple(x.shape))
            return from_local(fetch(x, chunked.holdings), spread)
        x = x.full_tensor()
    return from_local(x, Spread(ranks.mesh, (Replicate(),), tuple(x.shape)))


def _gathered_call(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run ``func`` on whole tensors, and pass on to the split ones what it wrote to them."""
    name = name_of(func)
    sources = {id(x): x for x in split_among(args, kwargs)}
    copies = {key: whole(x, name) for key, x in sources.items()}
    versions = {key: internals.version(copy) for key, copy in copies.items()}
    args, kwargs = tree_map_only(SplitTensor, lambda x: copies[id(x)], (args, kwargs))
    result = func(*args, **kwargs)
    bases = {id(internals.base(t)) for t in tree_leaves(result) if isinstance(t, Tensor)} | {
        id(result)
    }
    for key, source in sources.items():
        copy = copies[key]
        if internals.version(copy) != versions[key]:
            source.writable().copy_(take(copy, source.partition))
            result = source if result is copy else result
        elif id(copy) in bases:
            source.stands_for_view(copy, name)
    return result


def _unseen(operation: str) -> EachgradError:
    return EachgradError(
        f"{operation} cannot work on a tensor that is split across ranks. Use stock, out-of-place "
        "operations (checkpoint with use_reentrant=False), or move it outside the sharded model."
    )


def _lost_write(copy: _Copy) -> EachgradError:
    return EachgradError(
        f"{copy.operation} gives a view in one process but a copy across ranks, so an in-place "
        "change to the view or its base would not reach the other. Use an out-of-place operation."
    )

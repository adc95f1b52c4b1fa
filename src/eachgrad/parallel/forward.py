"""What happens around a sharded module's own forward method."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.generators import default_generators
from eachgrad.graph import nodes
from eachgrad.internals import tree_leaves, tree_map_only
from eachgrad.parallel.collectives import take
from eachgrad.parallel.partition import Partition
from eachgrad.parallel.ranks import Ranks, checksum, digest
from eachgrad.parallel.split_tensor import SplitTensor, enter, leave, split_among, whole


@dataclass
class _OuterCall:
    """One call from outside into a sharded model."""

    has_split: bool = False
    too_small: list[tuple[str, Partition]] = field(default_factory=list)


class _Thread(threading.local):
    call: _OuterCall | None = None


_THREAD = _Thread()


@dataclass(eq=False)
class ShardedForward:
    """Stands in for ``module.forward``. The outermost one converts from and to DTensors."""

    module: nn.Module
    place: str
    ranks: Ranks
    input_dim: int | None  # along which a whole first input is split
    check_inputs: bool
    earlier: Callable[..., Any] | None  # a forward that was set on the instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = torch.compiler.disable(self._call) if torch.compiler.is_compiling() else self._call
        return call(*args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if _THREAD.call is not None:
            return self._run(_THREAD.call, args, kwargs)
        _THREAD.call = call = _OuterCall()
        try:
            with ExitStack() as stack:
                if torch.is_inference_mode_enabled():  # its tensors do not record in-place writes
                    stack.enter_context(torch.inference_mode(False))
                    stack.enter_context(torch.no_grad())
                # A checkpoint reruns part of the model, from the inside, during the backward pass.
                if split_among(args, kwargs) or nodes.in_backward():
                    args, kwargs = self._entered(args, kwargs)
                    stack.enter_context(self._local_parameters())
                    return self._run(call, args, kwargs)
                stack.enter_context(self._in_step(args, kwargs))
                args, kwargs = self._entered(args, kwargs)
                call.has_split = stack.enter_context(self._local_parameters())
                output = self._run(call, args, kwargs)
                if call.too_small and not call.has_split:
                    place, partition = call.too_small[0]
                    partition.resized(partition.size, place)
                return tree_map_only(Tensor, lambda x: leave(x, self.ranks), output)
        finally:
            _THREAD.call = None

    def _entered(self, *inputs: Any) -> Any:
        return tree_map_only(DTensor, lambda x: enter(x, self.ranks), inputs)

    def _run(self, call: _OuterCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = next((name for name in ("input", "x") if name in kwargs), None)
        given: Any = args[0] if args else kwargs.get(key or "")
        x = self._split(call, given)
        if args:
            args = (x, *args[1:])
        elif key:
            kwargs = kwargs | {key: x}
        version = None if x is given else internals.version(x)
        forward = self.earlier or type(self.module).forward.__get__(self.module)
        output = forward(*args, **kwargs)
        if version is not None and internals.version(x) != version:  # the module wrote to its input
            given.copy_(whole(x, f"Writing in place to the input of {self.place}"))
        return output

    def _split(self, call: _OuterCall, x: Any) -> Any:
        """An input with fewer slices than ranks, such as a pooled one, stays whole."""
        dim = self.input_dim
        if type(x) in (Tensor, nn.Parameter) and dim is not None and x.ndim > dim:
            partition = Partition.usual(self.ranks, dim, x.shape[dim])
            if partition.narrowest:
                x = SplitTensor(take(x, partition), partition)
            else:
                call.too_small.append((f"The input of {self.place}", partition))
        call.has_split |= isinstance(x, SplitTensor)
        return x

    @contextmanager
    def _local_parameters(self) -> Iterator[bool]:
        """Show the model its DTensor parameters as split or whole. Yield whether any is split."""
        slots: list[tuple[dict[str, Any], str, Any]] = [
            (internals.own_parameters(module), name, parameter)
            for module in self.module.modules()
            for name, parameter in internals.own_parameters(module).items()
            if isinstance(parameter, DTensor)
        ]
        distinct = {id(parameter): parameter for _, _, parameter in slots}
        entered = {key: enter(parameter, self.ranks) for key, parameter in distinct.items()}
        versions = {key: internals.version(x) for key, x in entered.items()}
        try:
            for table, name, parameter in slots:
                table[name] = entered[id(parameter)]
            yield bool(split_among(entered))
        finally:
            for table, name, parameter in slots:
                table[name] = parameter
            for key, x in entered.items():
                # A DTensor does not see writes to its local tensor.
                if internals.version(x) != versions[key]:
                    torch.autograd.graph.increment_version(distinct[key])

    @contextmanager
    def _in_step(self, *inputs: Any) -> Iterator[None]:
        """Check that all ranks make the same call, and let them draw the same random numbers."""
        if not self.check_inputs:
            yield
            return
        leaves = tree_leaves(inputs)
        outline = [
            self.place,
            self.module.training,
            torch.is_grad_enabled(),
            *map(_outline, leaves),
        ]
        plain = [x for x in leaves if isinstance(x, Tensor) and not isinstance(x, DTensor)]
        device = self.ranks.device_for()
        contents = sum(checksum(x).to(device) for x in plain if x.layout == torch.strided)
        generators = default_generators(device)
        states = [generator.get_state() for generator in generators]
        randomness = digest(b"".join(state.numpy().tobytes() for state in states))
        by_outline, by_contents, by_randomness = self.ranks.dissenters(
            [digest(outline), contents, randomness]
        )
        if by_outline or by_contents:
            difference = "shapes, types or modes" if by_outline else "values"
            raise InvalidArgument(
                f"{self.place}: ranks {by_outline or by_contents} were called with other "
                f"{difference} than rank 0. The ranks of a sharded model work on one batch "
                "together: give each the same whole tensors, or one DTensor."
            )
        if not by_randomness:
            yield
            return
        for generator, state in zip(generators, states, strict=True):
            first = state.clone()
            self.ranks.copy_first(first)
            generator.set_state(first)
        try:
            yield
        finally:
            if self.ranks.rank in by_randomness:
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)


def _outline(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad, getattr(value, "placements", None)
    return value if isinstance(value, int | float | str | None) else type(value)

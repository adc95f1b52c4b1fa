"""Whole weights, fetched when a module or the autograd graph reads them, and dropped afterwards.

In the graph, each trained weight hangs from a leaf that has its shape and no memory. What autograd
saves of a weight is only where to find it again. So no memory is ever freed under a live tensor.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.parallel.fsdp.exchange import ShardExchange
from eachgrad.parallel.fsdp.units import Unit, Weight, apply_to_tensors
from eachgrad.parallel.ranks import checksum


@contextmanager
def unseen() -> Iterator[None]:
    """Fetching a weight is no part of the user's code, so no mode may follow or change it."""
    with (
        internals.no_function_modes(),
        internals.no_dispatch_modes(),
        internals.no_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


class _View(NamedTuple):
    weight: Weight
    geometry: tuple[Any, ...]  # The arguments of as_strided.


class _ParameterTable(dict[str, Any]):
    """In place of a module's ``_parameters``."""

    def __init__(self, parameters: Mapping[str, Any], gathering: "Gathering") -> None:
        super().__init__(parameters)
        self._gathering = gathering

    def __getitem__(self, key: str) -> Any:
        return self._gathering.whole(super().__getitem__(key))

    def items(self) -> Any:
        """Outside the user's code, listing the parameters fetches none."""
        return ((key, self[key]) for key in self) if self._gathering.is_forward else super().items()


class Gathering:
    def __init__(self, model: nn.Module, units: Sequence[Unit], exchange: ShardExchange) -> None:
        self._model, self._units, self._exchange = model, units, exchange
        self._unit_of = {weight: unit for unit in units for weight in unit.weights}
        self._weights = {id(weight.parameter): weight for weight in self._unit_of}
        self._leaves = {w: _leaf(w) for w in self._unit_of if w.parameter.requires_grad}
        self._held: dict[Unit, dict[Weight, Tensor]] = {}
        self._by_memory: dict[int, Weight] = {}
        self._attached: dict[Weight, Tensor] = {}
        self._running: list[Unit] = []
        self._checksums: dict[Weight, Tensor] = {}
        self._changes: dict[Weight, Tensor] = {}
        self._alter: Callable[[Tensor, Tensor], object] | None = None
        self.is_forward = False

    def leaf(self, parameter: Tensor) -> Tensor:
        weight = self._weights.get(id(parameter))
        return parameter if weight is None else self._leaves[weight]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for unit in self._units:
                before, after = partial(self._before, unit), partial(self._after, unit)
                for table, key, is_before in unit.hook_places():
                    undo.callback(table.__setitem__, key, table[key])
                    table[key] = before if is_before else after
                # register_fsdp_forward_method calls these by name.
                for name, hook in (("_pre_forward", before), ("_post_forward", after)):
                    setattr(unit.state, name, hook)
                    undo.callback(delattr, unit.state, name)
            for module in self._model.modules():
                if any(
                    id(parameter) in self._weights
                    for parameter in internals.own_parameters(module).values()
                ):
                    undo.callback(
                        internals.set_own_parameters, module, internals.own_parameters(module)
                    )
                    internals.set_own_parameters(
                        module, _ParameterTable(internals.own_parameters(module), self)
                    )
            undo.callback(self._drop_all)
            yield

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around the user's code."""
        reshards = any(unit.reshards for unit in self._units)
        self.is_forward, self._attached, self._changes = True, {}, {}
        try:
            with saved_tensors_hooks(self._pack, self._unpack) if reshards else nullcontext():
                yield
        finally:
            self.is_forward, self._running = False, []
            with unseen():
                self._refuse_changes()

    @contextmanager
    def altered(self, alter: Callable[[Tensor, Tensor], object]) -> Iterator[None]:
        """``alter(parameter, whole)`` changes this rank's copies. Other ranks read the shards."""
        self._drop_all()
        self._alter = alter
        try:
            yield
        finally:
            self._alter = None
            self._drop_all()

    def whole(self, parameter: Any) -> Any:
        weight = self._weights.get(id(parameter))
        if weight is None:
            return parameter
        with unseen():
            values = self._values(weight)
            if self.is_forward and weight not in self._checksums:
                self._checksums[weight] = checksum(values)
            if weight in self._leaves and weight not in self._attached:
                with torch.enable_grad():
                    attached = torch.ops.aten._unsafe_view(self._leaves[weight], values.shape)
                attached.data = values
                self._attached[weight] = attached
        return self._attached.get(weight, values)

    def _values(self, weight: Weight) -> Tensor:
        unit = self._unit_of[weight]
        if unit not in self._held:
            for other in [u for u in self._held if u.reshards and u not in self._running]:
                self._drop(other)
            self._held[unit] = self._exchange.gather(unit)
            for own, values in self._held[unit].items():
                self._by_memory[_memory(values)] = own
                if self._alter is not None:
                    self._alter(own.parameter, values)
        return self._held[unit][weight]

    def _drop(self, unit: Unit) -> None:
        self._compare_checksums(unit)
        for weight, values in self._held.pop(unit).items():
            del self._by_memory[_memory(values)]
            self._attached.pop(weight, None)

    def _drop_all(self) -> None:
        for unit in list(self._held):
            self._drop(unit)

    def _compare_checksums(self, unit: Unit) -> None:
        for weight, values in self._held[unit].items():
            if weight in self._checksums:
                differs = self._checksums.pop(weight) != checksum(values)
                self._changes[weight] = self._changes.get(weight, differs) | differs

    def _refuse_changes(self) -> None:
        for unit in self._held:
            self._compare_checksums(unit)
        flags = torch.stack([*self._changes.values()]).tolist() if self._changes else []
        if any(flags):
            self._drop_all()
            changed: Tensor = list(self._changes)[flags.index(True)].parameter
            name = next(name for name, p in self._model.named_parameters() if p is changed)
            raise EachgradError(
                f"The forward pass changes {name} in place. Under fully_shard that reaches only "
                "one rank's copy, and is lost. Change it after the step, from callback=."
            )

    def _before(self, unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._running += [unit] * self.is_forward  # Or this is a checkpoint's second pass.
        return _cast((args, kwargs), unit.policy.cast_forward_inputs and unit.policy.param_dtype)

    def _after(self, unit: Unit, module: nn.Module, args: Any, output: Any) -> Any:
        if unit in self._running:
            self._running.remove(unit)
        return _cast(output, unit.policy.output_dtype)

    def _pack(self, tensor: Tensor) -> Any:
        with internals.no_function_modes():
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                weight = self._by_memory.get(_memory(tensor))
                if weight is not None and tensor.dtype == weight.dtype:
                    return _View(weight, (tensor.shape, tensor.stride(), tensor.storage_offset()))
            # An output that held its own node would never be freed.
            return tensor.detach(), 0 if tensor.is_inference() else internals.version(tensor)

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _View):
            with unseen():
                return self._values(packed.weight).as_strided(*packed.geometry)
        tensor: Tensor = packed[0]
        # Hooks end torch's check.
        if not tensor.is_inference() and internals.version(tensor) != packed[1]:
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)}, which the gradient needs, has been "
                "modified by an inplace operation."
            )
        return tensor


def _leaf(weight: Weight) -> Tensor:
    one = torch.zeros((), dtype=weight.dtype, device=weight.local.device)
    return one.expand(weight.parameter.shape).requires_grad_()


def _memory(tensor: Tensor) -> int:
    return internals.storage_id(tensor)


def _cast(value: Any, dtype: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return apply_to_tensors(cast, value) if dtype else value

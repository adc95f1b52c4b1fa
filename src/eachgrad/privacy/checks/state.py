"""Noticing, undoing and redoing what a forward pass writes to buffers and parameters."""

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.internals import local_part
from eachgrad.privacy.containers import tensors_in
from eachgrad.privacy.flow.shadows import is_followable


class _ModelTensor(NamedTuple):
    table: dict[str, Any]  # A module's buffers or parameters.
    key: str
    tensor: Tensor | None
    values: Tensor | None = None  # A copy, unless they are still in the tensor.
    exists: bool = True


class ModelState:
    """Some of a model's tensors at one moment, with the other attributes of their modules."""

    def __init__(
        self, slots: dict[str, _ModelTensor], attributes: list[tuple[nn.Module, dict[str, Any]]]
    ) -> None:
        self.slots, self._attributes = slots, attributes

    def __bool__(self) -> bool:
        return bool(self.slots)

    def apply(self) -> None:
        for module, attributes in self._attributes:  # Such as the length of a cache.
            # A fully sharded model has other tables of parameters during a step.
            table = internals.own_parameters(module)
            vars(module).update(attributes)
            internals.set_own_parameters(module, table)
            for added in vars(module).keys() - attributes.keys():
                del vars(module)[added]
        for table, key, tensor, values, exists in self.slots.values():
            if not exists:
                table.pop(key, None)
                continue
            table[key] = tensor
            if tensor is not None and values is not None:
                if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
                    tensor.detach().copy_(values)
                else:
                    tensor.data = values.clone()


class Writes(NamedTuple):
    before: ModelState
    after: ModelState

    def disagreement(self, other: "Writes") -> str | None:
        """Name a tensor that two passes from the same state left with different values."""
        ours, theirs = other.before.slots | self.after.slots, self.before.slots | other.after.slots
        differ = (
            name for name in ours if not _same_values(_values(ours[name]), _values(theirs[name]))
        )
        return next(differ, None)


NO_WRITES = Writes(ModelState({}, []), ModelState({}, []))


def _values(slot: _ModelTensor) -> Tensor | None:
    return slot.tensor if slot.values is None else slot.values


def _same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """Exact equality, under which NaN equals itself."""
    if first is None or second is None:
        return first is second
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided:
        return all(map(_same_values, _sparse_parts(first), _sparse_parts(second)))
    return torch.equal(first, second) or bool(first.isclose(second, 0, 0, equal_nan=True).all())


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    entries = tensor.to_sparse_coo().coalesce()
    return entries.indices(), entries.values()


def _memory(tensor: Tensor) -> int:
    tensor = local_part(tensor)
    is_plain = is_followable(tensor) and not internals.functorch.is_functorch_wrapped_tensor(tensor)
    return internals.storage_id(tensor) if is_plain else id(tensor)


class Snapshot:
    """A model before a forward pass. A tensor is copied only when it is about to be written.

    The trail announces each write, even one through ``.data``, so no values need comparing.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._attributes = {path: vars(module).copy() for path, module in self._modules.items()}
        self._tables = [
            (path, table, dict(table.items()))
            for path, module in self._modules.items()
            for table in (internals.own_buffers(module), internals.own_parameters(module))
        ]
        self._written: set[str] = set()

    def _slots_in(self, now: bool) -> Iterator[tuple[str, _ModelTensor]]:
        for path, table, before in self._tables:
            for key, tensor in (table if now else before).items():
                yield f"{path}.{key}" if path else key, _ModelTensor(table, key, tensor)

    @cached_property
    def _slots(self) -> dict[str, _ModelTensor]:
        return dict(self._slots_in(now=False))

    @cached_property
    def _names_by_memory(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, slot in self._slots.items():
            if slot.tensor is not None and not nn.parameter.is_lazy(slot.tensor):
                names.setdefault(_memory(slot.tensor), []).append(name)
        return names

    def before_write(self, tensor: Tensor) -> None:
        for name in self._names_by_memory.get(_memory(tensor), ()):
            if name not in self._written:
                self._written.add(name)
                self._slots[name] = _with_copy(self._slots[name])

    def saved_values(self) -> Iterator[tuple[str, Tensor]]:
        """What the model's ``state_dict`` may now hold, but for parameters that were left alone."""
        for name, slot in self.writes().after.slots.items():
            yield from [] if slot.tensor is None else [(name, slot.tensor)]
        for path, module in self._modules.items():
            values = [*internals.own_buffers(module).items()]
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                values += [("_extra_state", x) for x in tensors_in(module.get_extra_state())]
            yield from ((f"{path}.{key}".lstrip("."), x) for key, x in values if x is not None)

    def replacements(self) -> Iterator[Tensor]:
        """The tensors that have been put in since."""
        for _, table, before in self._tables:
            yield from (x for key, x in table.items() if x is not None and x is not before.get(key))

    def writes(self) -> Writes:
        """What has been written, replaced or added since."""
        if not self._written and all(
            len(table) == len(before) and all(map(operator.is_, table.values(), before.values()))
            for _, table, before in self._tables
            if table or before
        ):
            return NO_WRITES
        after = {
            name: _with_copy(slot)
            for name, slot in self._slots_in(now=True)
            if name in self._written
            or name not in self._slots
            or slot.tensor is not self._slots[name].tensor
        }
        before = {
            name: self._slots.get(name) or _ModelTensor(slot.table, slot.key, None, exists=False)
            for name, slot in after.items()
        }
        paths = _paths(after)
        return Writes(
            ModelState(before, [(self._modules[path], self._attributes[path]) for path in paths]),
            ModelState(
                after, [(self._modules[path], vars(self._modules[path]).copy()) for path in paths]
            ),
        )


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Trials must leave no count, and no extreme value, in a module's plain attributes."""
    before = ModelState({}, [(module, vars(module).copy()) for module in model.modules()])
    try:
        yield
    finally:
        before.apply()


def _with_copy(slot: _ModelTensor) -> _ModelTensor:
    return slot if slot.tensor is None else slot._replace(values=slot.tensor.detach().clone())


def _paths(names: Collection[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}

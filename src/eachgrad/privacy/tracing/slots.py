"""Which slot each tensor of a pass has, and tensors whose values are still to come."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from eachgrad import internals
from eachgrad.privacy.tracing.calls import TensorOutline

_READ_UNSEEN = (
    "This tensor has no values yet, because eachgrad is compiling the private step, and it was "
    "read by another thread or by an extension. Read it in the model's own code, or train without "
    "compile=True and torch.compile."
)


@dataclass
class SlotStorage:
    """One storage. ``root`` is the slot that first had it."""

    root: int
    outline: TensorOutline
    is_computed: bool  # By the recorded calls. Otherwise it came in.
    views: dict[object, int] = field(default_factory=dict)
    has_alias: bool = False  # From ``detach`` or ``.data``.


class Slots:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self.count = 0
        self._by_id: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._memories: weakref.WeakKeyDictionary[Any, SlotStorage] = weakref.WeakKeyDictionary()

    def memory(self, tensor: Tensor) -> SlotStorage | None:
        try:
            return self._memories.get(tensor.untyped_storage())
        except RuntimeError:  # It is sparse, or a wrapper.
            return None

    def is_computed(self, tensor: Tensor) -> bool:
        memory = self.memory(tensor)
        return memory is not None and memory.is_computed

    def find(self, tensor: Tensor) -> int | None:
        known = self._by_id.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        memory = self.memory(tensor)  # Autograd and subclasses wrap the same memory anew, unseen.
        return None if memory is None else memory.views.get(_view_of(tensor))

    def add(self, tensor: Tensor, is_computed: bool) -> int:
        slot, storage = self.count, tensor.untyped_storage()
        self.count += 1
        memory = self._memories.get(storage)
        if memory is None:
            memory = self._memories[storage] = SlotStorage(
                slot, TensorOutline.of(tensor), is_computed
            )
        memory.views.setdefault(_view_of(tensor), slot)
        self._by_id[id(tensor)] = weakref.ref(tensor), slot
        return slot

    def alive(self) -> dict[int, tuple[Any, TensorOutline]]:
        """The computed storages that something still holds, by their roots."""
        found = list(self._memories.items())
        return {m.root: (storage, m.outline) for storage, m in found if m.is_computed}


def _view_of(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def hollow(outline: TensorOutline) -> Tensor:
    """A tensor without memory, which ``on`` can give it later."""
    tensor = outline.empty()
    storage: Any = tensor.untyped_storage()
    storage.promised_bytes = storage.nbytes()
    _empty(storage)
    return tensor


def _empty(storage: Any) -> None:
    storage.resize_(0)
    internals.lock(storage, _READ_UNSEEN)


def _restore(storage: Any) -> bool:
    """Give a storage its memory if it is hollow, and say whether it was."""
    if storage.nbytes() or not hasattr(storage, "promised_bytes"):
        return False
    internals.unlock(storage)
    storage.resize_(storage.promised_bytes)
    return True


@contextmanager
def viewable(tensor: Tensor) -> Iterator[None]:
    """torch checks a view against its storage's size."""
    storage: Any = tensor.untyped_storage()
    is_hollow = _restore(storage)
    try:
        yield
    finally:
        if is_hollow:
            _empty(storage)


def on(storage: Any, outline: TensorOutline) -> Tensor:
    """A tensor of its own over a storage, which gets its memory if it is hollow."""
    _restore(storage)
    blank = outline._replace(shape=(0,), strides=(1,)).empty()
    return blank.set_(storage, 0, outline.shape, outline.strides)

"""Noticing, and undoing, what a forward pass writes to buffers and parameters."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from eachgrad.errors import SamplesInteract


class _Slot(NamedTuple):
    tensor: Tensor | None
    version: int
    copy: Tensor | None


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def _tables(
    modules: dict[str, nn.Module],
) -> Iterator[tuple[str, dict[str, Tensor | None], bool]]:
    for path, module in modules.items():
        prefix = f"{path}." if path else ""
        yield prefix, module._buffers, True
        yield prefix, module._parameters, False  # type: ignore[misc]


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """Exact equality, under which NaN equals itself."""
    if first is None or second is None:
        return first is second
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided:
        return all(map(same_values, _sparse_parts(first), _sparse_parts(second)))
    return torch.equal(first, second) or bool(first.isclose(second, 0, 0, equal_nan=True).all())


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    entries = tensor.to_sparse_coo().coalesce()
    return entries.indices(), entries.values()


class Snapshot:
    """A model's buffers and parameters at one moment.

    It copies every buffer, and the parameters named in ``copied`` (None: all). For the others it
    notices a write from the version counter, but cannot undo it.
    """

    def __init__(self, model: nn.Module, copied: Collection[str] | None = None) -> None:
        self._modules = dict(model.named_modules())
        self._attributes = {path: vars(module).copy() for path, module in self._modules.items()}
        self._tables = list(_tables(self._modules))
        self._thorough = copied is None
        self._slots: dict[str, _Slot] = {}
        for prefix, table, buffers in self._tables:
            for key, tensor in table.items():
                wanted = buffers or copied is None or prefix + key in copied
                copy = tensor.detach().clone() if wanted and tensor is not None else None
                self._slots[prefix + key] = _Slot(tensor, _version(tensor), copy)

    def written(self) -> dict[str, Tensor | None]:
        """Return a copy of each tensor that has been written, replaced or added since."""
        found = {}
        for prefix, table, _ in self._tables:
            for key, tensor in table.items():
                slot = self._slots.get(prefix + key)
                if slot is None or self._differs(slot, tensor):
                    found[prefix + key] = None if tensor is None else tensor.detach().clone()
        return found

    def value(self, name: str) -> Tensor | None:
        return self._slots[name].copy if name in self._slots else None

    def can_restore(self, name: str) -> bool:
        slot = self._slots.get(name)
        return slot is None or slot.tensor is None or slot.copy is not None

    def restore(self, names: Collection[str]) -> None:
        """Also put back their modules' attributes, such as the length of a cache in a buffer."""
        if not names:
            return
        for path in {name.rpartition(".")[0] for name in names}:
            attributes = vars(self._modules[path])
            attributes.update(self._attributes[path])
            for added in attributes.keys() - self._attributes[path].keys():
                del attributes[added]
        for prefix, table, _ in self._tables:
            for key in [key for key, _ in table.items() if prefix + key in names]:
                slot = self._slots.get(prefix + key)
                if slot is None:
                    del table[key]
                    continue
                table[key] = slot.tensor
                if slot.tensor is not None and slot.copy is not None:
                    if slot.tensor.shape == slot.copy.shape:
                        slot.tensor.detach().copy_(slot.copy)
                    else:
                        slot.tensor.data = slot.copy.clone()
                    self._slots[prefix + key] = slot._replace(version=_version(slot.tensor))

    def _differs(self, slot: _Slot, tensor: Tensor | None) -> bool:
        if tensor is not slot.tensor or _version(tensor) != slot.version:
            return True
        # Writes through .data leave the version alone. Comparing values would stall a GPU.
        comparable = slot.copy is not None and (self._thorough or slot.copy.is_cpu)
        return comparable and not same_values(tensor, slot.copy)

    def disagreement(
        self, first: dict[str, Tensor | None], second: dict[str, Tensor | None]
    ) -> str | None:
        """Name a tensor that two passes from this snapshot left with different values."""
        for name in first | second:
            before = self.value(name)
            if not same_values(first.get(name, before), second.get(name, before)):
                return name
        return None


def state_leak(model: nn.Module, name: str, restored: bool = True) -> SamplesInteract:
    path, _, _ = name.rpartition(".")
    layer = dict(model.named_modules())[path]
    message = (
        f"The forward pass changes {name} ({type(layer).__name__}) with the data. No noise covers "
        f"that, so the model would reveal its records. {remedy_for(layer)}"
    )
    if not restored:
        message += " The write could not be undone: load a checkpoint before using this model."
    return SamplesInteract(message)


def stores_or_mixes(layer: nn.Module) -> bool:
    """Whether this is a stock layer that, in its present mode, breaks the guarantee."""
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return layer.training or layer.running_mean is None
    if isinstance(layer, nn.modules.instancenorm._InstanceNorm):
        return layer.training and layer.track_running_stats
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None


def remedy_for(layer: nn.Module) -> str:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return (
            "Swap it for GroupNorm with eachgrad.privacy.replace_batch_norm(model), or put it in "
            "eval mode with running statistics from public data."
        )
    if isinstance(layer, nn.modules.instancenorm._InstanceNorm):
        return "Build it with track_running_stats=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return "Build it without max_norm."
    return "Make it treat each record alone and store nothing, or put it in eval mode."

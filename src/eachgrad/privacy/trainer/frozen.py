"""Frozen weights that a checkpoint leaves out, since building the model brings them back."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.errors import EachgradError
from eachgrad.internals import local_part
from eachgrad.privacy.flow.shadows import is_followable
from eachgrad.privacy.trainer.averages import PREFIX

_PREFIXES = {"model": "", "average": PREFIX}
_LEAST_BYTES = 1 << 20

LeftOut = dict[str, dict[str, str | None]]  # For each part, each missing key's fingerprint.


class FrozenWeights:
    """Only a weight that is still, bit for bit, what the trainer was given is left out."""

    def __init__(self, model: nn.Module, trained: Collection[Tensor]) -> None:
        self._model, kept = model, set(map(id, trained))
        frozen = {
            key: value
            for key, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and id(value) not in kept and _has_values(value)
        }
        # A few frozen weights are often random features, which no one could bring back.
        saves_much = _size(set(frozen.values())) > max(_LEAST_BYTES, _size(trained))
        self._at_first = {key: _fingerprint(_whole(x)) for key, x in frozen.items() if saves_much}

    def leave_out(self, states: Mapping[str, Any]) -> LeftOut:
        """Delete them from the states of the model and of its average."""
        left_out: LeftOut = {}
        for part in _PREFIXES.keys() & states.keys():
            for name, fingerprint in self._at_first.items():
                key = _PREFIXES[part] + name
                if key in states[part] and _fingerprint(states[part][key]) == fingerprint:
                    del states[part][key]
                    left_out.setdefault(part, {})[key] = fingerprint
        return left_out

    def put_back(self, path: object, left_out: LeftOut, states: Mapping[str, Any]) -> None:
        """Complete a file's states with the model's own weights, if they are the same ones."""
        own = self._model.state_dict() if left_out else {}
        for part, fingerprints in left_out.items():
            for key, fingerprint in fingerprints.items():
                name = key.removeprefix(_PREFIXES[part])
                if _fingerprint(own.get(name)) != fingerprint:
                    raise EachgradError(
                        f"Cannot load {path}: it leaves out the frozen weights, and this model's "
                        f"{name} is not the one that it was saved with. Give the model the same "
                        "base weights, in the same dtype, and load again. Nothing has changed."
                    )
                states[part][key] = own[name]


def _size(tensors: Collection[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _whole(tensor: Any) -> Any:
    """A checkpoint holds a sharded weight whole. Every rank must ask."""
    return tensor if tensor is local_part(tensor) else tensor.detach().full_tensor()


def _has_values(tensor: Tensor) -> bool:
    return _is_plain(local_part(tensor))


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return is_followable(value) and not (value.is_meta or value.is_quantized)


def _fingerprint(value: Any) -> str | None:
    if not _is_plain(value):
        return None
    digest = hashlib.sha256(f"{value.dtype} {list(value.shape)}".encode())
    digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:32]

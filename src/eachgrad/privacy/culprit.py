"""Watching a model's layers during a forward pass, to name the one that mixes records."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    """One call of a layer. Each tensor is a list of the slices that might be the record's."""

    path: str
    inputs: list[list[Tensor]]
    outputs: list[list[Tensor]]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_nested]


@contextmanager
def watching(
    model: nn.Module,
    after: Callable[[str, list[Tensor]], None],
    before: Callable[[list[Tensor]], None] | None = None,
) -> Iterator[None]:
    """Show every layer's inputs to ``before``, and its path and outputs to ``after``."""

    def entering(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if before is not None:
            before(tensors_in((args, kwargs)))

    def leaving(path: str, layer: nn.Module, args: Any, output: Any) -> None:
        after(path, tensors_in(output))

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # These take no hooks.
                hooks.enter_context(layer.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(leaving, path)))
        yield


def trace(model: nn.Module, run: Callable[[], object], position: int, size: int) -> list[Call]:
    """Follow the record at ``position`` of a batch of ``size``. Inner layers come first."""
    calls: list[Call] = []
    entered: list[list[list[Tensor]]] = []

    def slices(tensors: list[Tensor]) -> list[list[Tensor]]:
        # The batch may lie along any dimension that it divides.
        return [
            [
                tensor.detach().chunk(size, dim)[position].clone()
                for dim, length in enumerate(tensor.shape)
                if length and length % size == 0
            ]
            for tensor in tensors
            if tensor.layout == torch.strided
        ]

    with watching(
        model,
        lambda path, outputs: calls.append(Call(path, entered.pop(), slices(outputs))),
        lambda inputs: entered.append(slices(inputs)),
    ):
        run()
    return calls


def first_to_differ(first: list[Call], second: list[Call], tolerance: float) -> str | None:
    """The path of the first layer that gave the record other outputs for the same inputs."""

    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        a, b = a.float().nan_to_num(0, 0, 0), b.float().nan_to_num(0, 0, 0)
        return bool((a - b).norm() <= tolerance * a.norm())

    def agree(ours: list[list[Tensor]], theirs: list[list[Tensor]]) -> bool:
        pairs = zip(ours, theirs, strict=False)
        return all(any(close(a, b) for a in x for b in y) for x, y in pairs if x and y)

    for ours, theirs in zip(first, second, strict=False):
        if ours.path != theirs.path:
            return None
        if agree(ours.inputs, theirs.inputs) and not agree(ours.outputs, theirs.outputs):
            return ours.path
    return None

"""Calling a model as ONNX does: named tensors in, named tensors out, and no state."""

import copy
import dataclasses
import inspect
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.export.tracing.half import LARGEST, is_lost
from eachgrad.internals import keystr, tree_leaves, tree_map_with_path


class FlatModel(nn.Module):
    """The model as a function from a list of tensors to a tuple of them.

    Arguments that are not tensors keep the example's values.
    """

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._by_keyword = isinstance(example_inputs, Mapping)
        self._filled = partial(_rebuilt, _name_arguments(model, example_inputs))
        named: list[tuple[str, Tensor]] = []
        self._filled(lambda *pair: named.append(pair))
        if not named:
            raise InvalidArgument(
                "example_inputs holds no tensor. Give a tensor, a tuple of the model's positional "
                "arguments, or a dict of its keyword arguments."
            )
        self.input_names = _distinct([name for name, _ in named], taken=())
        self.example = [leaf for _, leaf in named]

    def run(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's output tensors, under names that no input has."""
        given = iter(tensors)
        arguments = self._filled(lambda *_: next(given))
        result = self.model(**arguments) if self._by_keyword else self.model(*arguments.values())
        outputs = list(_tensors(result, ""))
        if not outputs:
            raise InvalidArgument(
                f"The model returns a {type(result).__name__} in which no tensor was found. "
                "Return tensors, or tuples, lists, dicts or dataclasses of them."
            )
        names = [re.sub(r"^(?=_\d|$)", "output", path) for path, _ in outputs]
        tensors = [tensor for _, tensor in outputs]
        return dict(zip(_distinct(names, taken=self.input_names), tensors, strict=True))

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.run(tensors).values())


def _name_arguments(model: nn.Module, example_inputs: Any) -> dict[str, Any]:
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs)
    given = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(given)}


def _tensors(result: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    items: Any = ()
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, Mapping):
        items = result.items()
    elif dataclasses.is_dataclass(result):
        items = [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    elif isinstance(result, tuple | list):
        items = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    for key, item in items:
        yield from _tensors(item, f"{path}_{key}")


def _rebuilt(
    tree: Any, change: Callable[[str, Tensor], Any], path: str = "", above: tuple[int, ...] = ()
) -> Any:
    """A copy with other tensors. Objects that torch cannot take apart are copied by attribute."""

    def leaf(keys: Any, value: Any) -> Any:
        name = path + keystr(keys)
        if isinstance(value, Tensor):
            return change(name, value)
        if id(value) in above or not _holds_tensors(value, set()):
            return value
        twin = copy.copy(value)
        for key, part in _parts(value).items():
            new = _rebuilt(part, change, f"{name}_{key}", (*above, id(value)))
            if isinstance(value, dict) and key in value:
                twin[key] = new
            else:
                object.__setattr__(twin, key, new)
        return twin

    return tree_map_with_path(leaf, tree)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    if callable(value) or inspect.ismodule(value):
        return {}  # A layer's weights are constants.
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _holds_tensors(value: Any, seen: set[int]) -> bool:
    if isinstance(value, Tensor) or id(value) in seen:
        return isinstance(value, Tensor)
    seen.add(id(value))
    return any(_holds_tensors(part, seen) for part in tree_leaves(_parts(value)))


def _distinct(paths: Sequence[str], taken: Sequence[str]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = re.sub(r"[\W_]+", "_", path).strip("_") or "value"
        if name in taken:
            name = f"output_{name}"
        while name in names or name in taken:
            name += "_"
        names.append(name)
    return names


def on_cpu(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A copy that the model may overwrite, in ``dtype`` if it holds floating-point numbers."""
    dtype = dtype if tensor.is_floating_point() else None
    return tensor.detach().to("cpu", dtype, copy=True)


@contextmanager
def standing_in(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Put the model in eval mode, with copies of its tensors on the CPU in ``dtype``.

    Afterwards each module has exactly the attributes that it had, its lists and dicts their
    entries, and torch its random state. Unlike a deep copy, this works for every model, and keeps
    hooks and closures pointing at it.
    """
    saved = [(held, held.copy()) for module in model.modules() for held in _containers(module)]
    modes = {m: m.training for m in model.modules() if isinstance(m, torch.jit.ScriptModule)}
    copies: dict[int, Tensor] = {}  # Tied tensors stay tied.

    def copied(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = _copy(name, value, dtype)
        return copies[id(value)] if isinstance(value, Tensor) else value

    try:
        for prefix, module in model.named_modules():
            state, dot = vars(module), "." if prefix else ""
            state.update({key: copied(prefix + dot + key, value) for key, value in state.items()})
            for kind in ("_parameters", "_buffers"):
                state[kind] = {k: copied(prefix + dot + k, v) for k, v in state[kind].items()}
            if isinstance(module, nn.RNNBase):
                internals.refresh_flat_weights(module)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            _set_eval_mode(model)
            yield
    finally:
        for held, entries in saved:
            held.clear()
            (held.extend if isinstance(held, list) else held.update)(entries)
        for module, training in modes.items():
            module.training = training  # A scripted module keeps it outside its attributes.


def _containers(module: nn.Module) -> list[Any]:
    """Where a forward pass leaves things: the module's attributes, and caches among them."""
    kinds = (dict, defaultdict, OrderedDict, list, set)
    return [vars(module), *(value for value in vars(module).values() if type(value) in kinds)]


def _set_eval_mode(model: nn.Module) -> None:
    """By ``eval``, since a module's own ``train`` may do more than set the flag."""
    try:
        model.eval()
    except NotImplementedError:  # A module from torch.export has its mode fixed.
        for module in model.modules():
            vars(module)["training"] = False


def _copy(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InvalidArgument(f"{name} has no values yet. Load or run the model before exporting.")
    result = on_cpu(tensor, dtype)
    if result.dtype == torch.float16 and tensor.dtype != torch.float16 and tensor.numel():
        # What is not trained may be a mask, which is free to fall to -inf.
        size = tensor.abs() if tensor.requires_grad else tensor
        if tensor.ndim == 0 and is_lost(tensor.item()):
            # Like a Python number, it promotes nothing, and is applied in float32.
            result = on_cpu(tensor, torch.float32)
        elif (tensor.isfinite() & (size > LARGEST)).any():
            raise InvalidArgument(f"{name} overflows float16. Rescale it, or export in float32.")
        elif tensor.numel() == 1 and tensor.item() and not result.item():
            raise InvalidArgument(
                f"{name} is {tensor.item():.3g}, which is zero in float16. "
                "Make it a Python number or a tensor of shape [], or export in float32."
            )
    return nn.Parameter(result, False) if isinstance(tensor, nn.Parameter) else result

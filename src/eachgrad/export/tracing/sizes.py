"""Which sizes are dynamic, what they are called, and inputs of other sizes to try them on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.export import ExportedProgram

from eachgrad.errors import InvalidArgument

Dynamic = bool | Literal["batch"] | Mapping[str, Sequence[int] | Mapping[int, str]]
Axes = list[dict[int, str]]  # for each input, the dynamic axes and their names
SymbolicSizes = list[list[Any]]  # for each input and axis, an integer or a SymPy formula
InputShapes = tuple[tuple[int, ...], ...]  # one for each input

_AXIS_NAMES = {
    2: ("batch", "length"),
    4: ("batch", "channels", "height", "width"),
    5: ("batch", "channels", "depth", "height", "width"),
}


def choose_axes(dynamic: Dynamic, names: Sequence[str], tensors: Sequence[Tensor]) -> Axes:
    """The axes to leave open. Tracing then fixes those that the model needs fixed."""
    if isinstance(dynamic, Mapping):
        if unknown := [name for name in dynamic if name not in names]:
            raise InvalidArgument(
                f"dynamic names {unknown[0]!r}, which is not an input. "
                f"The inputs are {', '.join(names)}."
            )
        return [_given(n, t, dynamic.get(n, ())) for n, t in zip(names, tensors, strict=True)]
    if dynamic is not True and dynamic is not False and dynamic != "batch":
        raise InvalidArgument(
            f"dynamic cannot be {dynamic!r}. Give True, False, 'batch', or a dict from input "
            "names to axes, such as {'x': [0, 2, 3]}."
        )
    batch = next((len(tensor) for tensor in tensors if tensor.ndim), None)

    def is_open(tensor: Tensor, axis: int) -> bool:
        if axis == 0:  # Beside a larger batch, a size of one is there to be broadcast.
            return bool(dynamic) and (len(tensor) != 1 or batch == 1)
        # At rank 3, axis 1 is as often a sequence's length as it is the channels.
        channels = axis == 1 and tensor.ndim != 3 and tensor.is_floating_point()
        return dynamic is True and not channels and tensor.shape[axis] > 1

    return [{a: _axis_name(t, a) for a in range(t.ndim) if is_open(t, a)} for t in tensors]


def _given(name: str, tensor: Tensor, axes: Sequence[int] | Mapping[int, str]) -> dict[int, str]:
    valid = range(-tensor.ndim, tensor.ndim)
    labels = axes if isinstance(axes, Mapping) else {}
    if (
        not isinstance(axes, Sequence | Mapping)
        or any(axis not in valid for axis in axes)
        or not all(isinstance(label, str | None) for label in labels.values())
    ):
        raise InvalidArgument(
            f"dynamic gives {name} the axes {axes!r}, but its shape is {list(tensor.shape)}. "
            "Give a list of its axes, or a dict from axes to names, each a string."
        )
    return {a % tensor.ndim: labels.get(a) or _axis_name(tensor, a % tensor.ndim) for a in axes}


def _axis_name(tensor: Tensor, axis: int) -> str:
    if tensor.ndim in _AXIS_NAMES:
        return _AXIS_NAMES[tensor.ndim][axis]
    return "batch" if axis == 0 else "length" if tensor.ndim == 3 else f"size_{axis}"


def without_ones(tensors: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """Double each dynamic size of one, which tracing could not tell from a broadcast."""
    shapes = [
        [2 if size == 1 and axis in open_axes else size for axis, size in enumerate(tensor.shape)]
        for tensor, open_axes in zip(tensors, axes, strict=True)
    ]
    return resized(tensors, shapes)


def traced_sizes(program: ExportedProgram) -> SymbolicSizes:
    inputs = set(program.graph_signature.user_inputs)
    placeholders = [n for n in program.graph.find_nodes(op="placeholder") if n.name in inputs]
    return [[_formula(size) for size in node.meta["val"].shape] for node in placeholders]


def _formula(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def name_sizes(model: ir.Model, axes: Axes) -> None:
    """Replace the tracer's symbols, such as s77, by names such as batch."""
    names: dict[str, str] = {}
    for value, open_axes in zip(model.graph.inputs, axes, strict=True):
        for axis, name in open_axes.items():
            symbol = str(value.shape[axis]) if value.shape is not None else ""
            if re.fullmatch(r"s\d+", symbol) and symbol not in names:
                # One name means one size, so a size that is free to differ gets its own.
                choices = (name, f"{value.name}_{name}", f"{value.name}_{name}_{axis}")
                names[symbol] = next(c for c in choices if c not in names.values())

    def rename(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        if size.value.isdecimal():  # Fixed during the trace. As a name, no runtime would check it.
            return int(size.value)
        return re.sub(r"\bs\d+\b", lambda match: names.get(match[0], match[0]), size.value)

    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([rename(size) for size in value.shape])


def other_inputs(tensors: Sequence[Tensor], sizes: SymbolicSizes) -> Iterator[list[Tensor]]:
    """Inputs like the example, at sizes that the trace allows, the most different first.

    Lengths double or halve, so that they stay as divisible as they were.
    """
    example = _symbols(tensors, sizes)
    leading = [formulas[0] for formulas in sizes if formulas and formulas[0] in example]
    batch = example[leading[0]] if leading else None
    batches = {symbol for symbol in leading if example[symbol] == batch}
    tried = [tuple(tuple(tensor.shape) for tensor in tensors)]
    for other_batch in (2 if batch == 3 else 3, batch):
        for factor in (Fraction(2), Fraction(1, 2), Fraction(1)):
            chosen = {
                symbol: other_batch if symbol in batches else max(1, int(size * factor))
                for symbol, size in example.items()
            }
            if (shapes := shapes_with(tensors, sizes, chosen)) not in tried:
                tried.append(shapes)
                yield resized(tensors, shapes)


def _symbols(tensors: Sequence[Tensor], sizes: SymbolicSizes) -> dict[Any, int]:
    return {
        size: tensor.shape[axis]
        for tensor, formulas in zip(tensors, sizes, strict=True)
        for axis, size in enumerate(formulas)
        if not isinstance(size, int) and size.is_Symbol
    }


def shapes_with(
    tensors: Sequence[Tensor], sizes: SymbolicSizes, chosen: Mapping[Any, Any]
) -> InputShapes:
    """The shapes, with other values for some of the symbols."""
    values = _symbols(tensors, sizes)
    values |= {symbol: value for symbol, value in chosen.items() if symbol in values}
    return tuple(
        tuple(_evaluate(size, values, own) for size, own in zip(f, t.shape, strict=True))
        for t, f in zip(tensors, sizes, strict=True)
    )


def _evaluate(size: Any, chosen: Mapping[Any, Any], own: int) -> int:
    value = size if isinstance(size, int) else size.subs(chosen)
    return max(1, int(value)) if isinstance(value, int) or value.is_number else own


def resized(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Fill new shapes with the example's own entries, so that indices and masks stay valid."""
    generator, results = torch.Generator().manual_seed(0), []
    for tensor, shape in zip(tensors, shapes, strict=True):
        result = tensor
        for axis, size in enumerate(shape):
            if size != tensor.shape[axis]:
                result = result.index_select(axis, torch.arange(size) % tensor.shape[axis])
        if result is not tensor and result.is_floating_point():
            # Samples that are copies of each other would hide a mix-up between them.
            shrink = 1 - torch.rand(result.shape, generator=generator, dtype=torch.float32) / 8
            result = torch.where(result == result.round(), result, result * shrink.to(result.dtype))
        results.append(result)
    return results

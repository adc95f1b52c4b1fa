"""What is known of a graph's values before it runs: constants, and shapes as formulas.

ONNX's own inference loses track of a dynamic size once it has been sliced out of a shape, cast and
joined again, and cannot work out a -1. Here sizes are SymPy expressions, so that two shapes can be
proved equal for every input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from eachgrad.export.editing import MARKER_DOMAIN, Array, attribute, is_op, operand

SymbolicShape = tuple[Any, ...]  # SymPy expressions

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_LARGEST_COMPUTED = 2**20  # elements
_LONGEST_SHAPE = 16
_ANONYMOUS_SIZES = (None, "", "?", "None", "-1")


class GraphFacts:
    """Answers are kept, and stay true while the graph is rewritten into an equal one."""

    def __init__(self) -> None:
        self._arrays: dict[ir.Value, Array | None] = {}
        self._dims: dict[ir.Value, SymbolicShape | None] = {}

    def constant(self, value: ir.Value | None) -> Array | None:
        """The value's contents, if they are the same in every run."""
        array = None if value is None else self._array(value)
        return None if array is None or array.dtype == object else array

    def dims(self, value: ir.Value) -> SymbolicShape | None:
        """The value's sizes, or None if even its rank is unknown."""
        if value not in self._dims:
            self._dims[value] = self._find_dims(value)
        return self._dims[value]

    def size(self, value: ir.Value | None, axis: int) -> int | None:
        """The size of an axis, if it is fixed."""
        dims = None if value is None else self.dims(value)
        if dims is None or not -len(dims) <= axis < len(dims) or not dims[axis].is_Integer:
            return None
        return int(dims[axis])

    def same_size(self, first: ir.Value, second: ir.Value, axis: int) -> bool:
        """Whether the sizes are equal by their formulas, or by the names that the file gives."""
        return any(
            a is not None and b is not None and a[axis] == b[axis]
            for a in (self.dims(first), _declared(first))
            for b in (self.dims(second), _declared(second))
        )

    def same_shape(self, first: ir.Value, second: ir.Value) -> bool:
        a, b = self.dims(first), self.dims(second)
        if a is None or b is None or len(a) != len(b):
            return False
        return all(self.same_size(first, second, axis) for axis in range(len(a)))

    def _find_dims(self, value: ir.Value) -> SymbolicShape | None:
        declared, derived = _declared(value), self._derive_dims(value)
        if derived is None or (declared is not None and len(declared) != len(derived)):
            return declared
        return tuple(
            given if given.is_Integer or worked_out.has(sympy.nan, sympy.zoo) else worked_out
            for given, worked_out in zip(
                declared or [_unknown() for _ in derived], derived, strict=True
            )
        )

    def _derive_dims(self, value: ir.Value) -> SymbolicShape | None:
        node = value.producer()
        if node is None:
            return None
        if is_op(node, "Cast", "CastLike", "Identity", "InstanceNormalization"):
            return self.dims(operand(node, 0))
        if node.domain == MARKER_DOMAIN:
            return self.dims(operand(node, 0))
        if is_op(node, "Transpose"):
            dims, order = self.dims(operand(node, 0)), attribute(node, "perm")
            return None if dims is None or order is None else tuple(dims[axis] for axis in order)
        if is_op(node, "ConstantOfShape"):
            return self._sizes(operand(node, 0))
        if is_op(node, "Reshape"):
            return self._reshaped(node)
        return None

    def _sizes(self, shape: ir.Value) -> SymbolicShape | None:
        array = self._array(shape)
        return None if array is None else tuple(sympy.sympify(size) for size in array.tolist())

    def _reshaped(self, node: ir.Node) -> SymbolicShape | None:
        before, asked = self.dims(operand(node, 0)), self._sizes(operand(node, 1))
        if asked is None:
            return None
        sizes = list(asked)
        for axis, size in enumerate(asked):
            if size == 0 and not attribute(node, "allowzero", 0):
                sizes[axis] = sympy.nan if before is None else before[axis]
        if -1 in sizes:
            total = sympy.nan if before is None else sympy.Mul(*before)
            sizes[sizes.index(-1)] = -total / sympy.Mul(*sizes)
        return tuple(sizes)

    def _array(self, value: ir.Value) -> Array | None:
        """Contents. An array of objects holds formulas of sizes, and NaN for what is unknown."""
        if value not in self._arrays:
            array = self._compute(value)
            if array is None and value.dtype in _INDEX_TYPES:
                shape = value.shape
                if shape is not None and shape.is_static():
                    short = math.prod(shape.numpy()) <= _LONGEST_SHAPE
                    array = np.full(shape.numpy(), sympy.nan, object) if short else None
            elif array is not None and array.dtype == object and not _has_formulas(array):
                array = array.astype(np.int64)
            self._arrays[value] = array
        return self._arrays[value]

    def _compute(self, value: ir.Value) -> Array | None:
        if value.is_graph_input():  # A caller can override an input's initializer.
            return None
        tensor, node = ir.convenience.get_const_tensor(value), value.producer()
        if tensor is not None:
            return None if tensor.dtype == ir.DataType.STRING else tensor.numpy()
        if node is None or node.domain != "":
            return None
        if node.op_type == "Shape":
            dims = self.dims(operand(node, 0))
            span = slice(attribute(node, "start"), attribute(node, "end"))
            return None if dims is None else np.array(dims[span], object)
        if node.op_type == "Size":
            dims = self.dims(operand(node, 0))
            return None if dims is None else np.array(sympy.Mul(*dims), object)
        if node.op_type in ("Cast", "CastLike"):
            return _cast(self._array(operand(node, 0)), value.dtype)
        compute = _MOVES.get(node.op_type)
        if compute is None and value.dtype in _INDEX_TYPES:
            compute = _INDEX_ARITHMETIC.get(node.op_type)
        if compute is None:
            return None
        inputs = [None if given is None else self._array(given) for given in node.inputs]
        if any(a is None and v is not None for a, v in zip(inputs, node.inputs, strict=True)):
            return None
        try:
            return np.asarray(compute(node, *inputs))
        except (TypeError, ValueError, IndexError):  # a formula where a number is needed
            return None


def _unknown() -> Any:
    return sympy.Dummy(integer=True, positive=True)


def _declared(value: ir.Value) -> SymbolicShape | None:
    if value.shape is None:
        return None
    return tuple(_declared_size(size) for size in value.shape)


def _declared_size(size: int | ir.SymbolicDim) -> Any:
    if isinstance(size, int):
        return sympy.Integer(size) if size >= 0 else _unknown()
    if size.value in _ANONYMOUS_SIZES:
        return _unknown()
    return sympy.Symbol(str(size.value), integer=True, positive=True)


def _has_formulas(array: Array) -> bool:
    return not all(sympy.sympify(entry).is_Integer for entry in array.flat)


def _cast(array: Array | None, dtype: ir.DataType | None) -> Array | None:
    if array is None or dtype is None or dtype == ir.DataType.STRING:
        return None
    if array.dtype == object:
        return array if dtype in _INDEX_TYPES else None
    return array.astype(dtype.numpy())


def _ints(array: Array) -> tuple[int, ...]:
    return tuple(int(entry) for entry in array.flat)


def _broadcast(data: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(data.shape, _ints(shape))
    if math.prod(sizes) > _LARGEST_COMPUTED:
        raise ValueError("too large to hold")
    return np.broadcast_to(data, sizes)


def fill_value(constant_of_shape: ir.Node) -> Array:
    tensor = attribute(constant_of_shape, "value")
    return np.zeros((), np.float32) if tensor is None else np.reshape(tensor.numpy(), ())


def _reshape(_: ir.Node, data: Array, shape: Array) -> Array:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(_ints(shape))])


def _slice(
    _: ir.Node,
    data: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    index = [slice(None)] * data.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else _ints(axes)):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return data[tuple(index)]


def _divide(a: Any, b: Any) -> Any:
    """Integer division. ONNX truncates, which is the floor only if nothing is negative."""
    quotient = sympy.sympify(a) / sympy.sympify(b)
    return sympy.floor(quotient) if quotient.is_nonnegative else sympy.nan


_MOVES: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": lambda node, shape: _broadcast(fill_value(node), shape),
    "Expand": lambda _, data, shape: _broadcast(data, shape),
    "Identity": lambda _, data: data,
    "Reshape": _reshape,
    "Squeeze": lambda _, data, axes=None: data.squeeze(None if axes is None else _ints(axes)),
    "Unsqueeze": lambda _, data, axes: np.expand_dims(data, _ints(axes)),
}

_INDEX_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Div": lambda _, a, b: np.frompyfunc(_divide, 2, 1)(a, b),
    "Gather": lambda node, data, at: data.take(at.astype(int), attribute(node, "axis", 0)),
    "Mul": lambda _, a, b: a * b,
    "Range": lambda _, start, limit, step: np.arange(int(start), int(limit), int(step)),
    "Slice": _slice,
    "Sub": lambda _, a, b: a - b,
}

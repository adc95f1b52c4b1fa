"""GroupNorm written out in means and variances, as Keras and hand-written layers have it.

Exporters spell this in many ways: sums divided by counts, masks of ones, a corrected variance,
x·s + (b − mean·s). So no spelling is matched. The nodes between the two Reshapes are read as a
formula in an element and its group's mean and variance, which must come to

    scale · (element − mean) / sqrt(variance + ε) + bias.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from eachgrad.export.editing import Array, attribute, is_op, operand, optional_operand
from eachgrad.export.facts import GraphFacts, SymbolicShape, fill_value
from eachgrad.export.forms import MOMENTS
from eachgrad.export.fusion.decomposed import Decomposed, NearMiss, origin

_ELEMENT, _MEAN = sympy.symbols("element mean", real=True)
_VARIANCE = sympy.Symbol("variance", nonnegative=True)
_DEVIATION = sympy.Symbol("deviation", positive=True)  # sqrt(variance + ε)

_POINTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": operator.truediv,
    "Equal": sympy.Eq,
    "Identity": lambda x: x,
    "Max": sympy.Max,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pow": lambda base, exponent: _power(base, exponent),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: sympy.Max(x, 0),
    "Sub": operator.sub,
    "Where": lambda condition, a, b: sympy.Piecewise((a, condition), (b, True)),
}
_REDUCTIONS = ("ReduceMean", "ReduceSum")
_MOST_NODES = 64
_OTHER_FORMULA = "it computes something other than (x - mean) / sqrt(variance + epsilon)"


def match_moments_form(opening: ir.Node, facts: GraphFacts) -> Decomposed | None:
    region, closings = _explore(opening.outputs[0])
    reductions = [node for node in region if node.op_type in _REDUCTIONS]
    if not closings or not reductions or not any(is_op(node, "Sqrt", "Pow") for node in region):
        return None
    # The result is computed last; an earlier Reshape reads an intermediate.
    closing = max(closings, key=lambda node: _depth(operand(node, 0), region))
    grouped, restored = facts.dims(opening.outputs[0]), facts.dims(closing.outputs[0])
    if grouped is None or restored is None or len(restored) < 2:
        raise NearMiss("the rank of its groups or of its result is unknown")

    kept = sorted(set(range(len(grouped))) - _axes(reductions[0], len(grouped), facts))
    if len(kept) != 2 or kept[0] != 0 or not grouped[kept[1]].is_Integer:
        raise NearMiss("its statistics are not taken per sample and group")
    axis = kept[1]
    channels_last = axis != 1
    channels = restored[-1 if channels_last else 1]
    split = axis + 1 < len(grouped) and grouped[axis] * grouped[axis + 1] == channels
    if channels_last and not (split and axis == len(grouped) - 2):
        raise NearMiss("its groups lie along another axis than the channels")

    channel_axes = (axis, axis + 1) if split else (axis,)
    reader = _Reader(facts, opening.outputs[0], grouped, channel_axes)
    scale, bias, epsilon = reader.solve(operand(closing, 0))
    groups = int(grouped[axis])
    return Decomposed(
        MOMENTS, opening.name, opening, closing, groups, epsilon, scale, bias, channels_last
    )


def _explore(grouped: ir.Value) -> tuple[list[ir.Node], list[ir.Node]]:
    """The arithmetic that follows a value, and the Reshapes at which it ends."""
    region: list[ir.Node] = []
    closings: list[ir.Node] = []
    pending = list(grouped.consumers())
    while pending and len(region) < _MOST_NODES:
        node = pending.pop(0)
        if is_op(node, "Reshape"):
            closings.append(node)
        elif is_op(node, *_POINTWISE, *_REDUCTIONS, "Sqrt") and node not in region:
            region.append(node)
            pending += node.outputs[0].consumers()
    return region, closings


def _depth(value: ir.Value, region: list[ir.Node]) -> int:
    """How many of the region's nodes the value depends on."""
    pending, seen = [value.producer()], set()
    while pending:
        node = pending.pop()
        if node in region and node is not None and node not in seen:
            seen.add(node)
            pending += node.predecessors()
    return len(seen)


def _axes(reduction: ir.Node, rank: int, facts: GraphFacts) -> set[int]:
    axes = attribute(reduction, "axes", facts.constant(optional_operand(reduction, 1)))
    return set() if axes is None else {int(axis) % rank for axis in np.ravel(axes)}


@dataclass(frozen=True)
class _Term:
    formula: Any
    axes: frozenset[int]  # where the value has the grouped tensor's size; elsewhere it has size 1


class _Reader:
    """Turns values into formulas. What varies with the channel alone becomes a symbol."""

    def __init__(
        self,
        facts: GraphFacts,
        grouped: ir.Value,
        dims: SymbolicShape,
        channel_axes: tuple[int, ...],
    ) -> None:
        self._facts, self._dims, self._channel_axes = facts, dims, channel_axes
        self._reduced = set(range(len(dims))) - {0, channel_axes[0]}
        self._terms = {grouped: _Term(_ELEMENT, self._spanned(dims))}
        self._visits = 0
        self._parameters: dict[Any, Array] = {}
        self._given: dict[Any, ir.Value] = {}
        self._epsilon: float | None = None

    def solve(self, result: ir.Value) -> tuple[Array | ir.Value, Array | ir.Value, float]:
        formula = self._read(result).formula
        scale = sympy.expand(formula.diff(_ELEMENT) * _DEVIATION)
        bias = sympy.expand(formula - scale * (_ELEMENT - _MEAN) / _DEVIATION)
        if self._epsilon is None:
            raise NearMiss(_OTHER_FORMULA)
        return self._evaluate(scale), self._evaluate(bias), self._epsilon

    def _evaluate(self, formula: Any) -> Array | ir.Value:
        if formula in self._given:
            return self._given[formula]
        if formula.free_symbols - {*self._parameters}:
            raise NearMiss(_OTHER_FORMULA)
        compute = sympy.lambdify([*self._parameters], formula, "numpy")
        return np.ravel(compute(*self._parameters.values())).astype(np.float64)

    def _read(self, value: ir.Value) -> _Term:
        if value not in self._terms:
            self._visits += 1
            if self._visits > 2 * _MOST_NODES:
                raise NearMiss(_OTHER_FORMULA)
            try:
                self._terms[value] = self._translate(value)
            except (TypeError, ValueError) as error:  # SymPy refuses, say, the maximum of a NaN.
                raise NearMiss(_OTHER_FORMULA) from error
        return self._terms[value]

    def _translate(self, value: ir.Value) -> _Term:
        array, node = self._facts.constant(value), value.producer()
        if array is not None:
            return self._constant(array)
        if origin(value).is_graph_input() and self._runs_along_channels(value):
            symbol = sympy.Symbol(f"given{len(self._given)}", real=True)
            self._given[symbol] = value
            return _Term(symbol, self._spanned(self._facts.dims(value)))
        if node is None or node.domain != "":
            raise NearMiss(_OTHER_FORMULA)
        if node.op_type in _REDUCTIONS:
            return self._reduce(node)
        if node.op_type in ("ConstantOfShape", "Reshape"):
            return _Term(_number(_filling(value)), self._spanned(self._facts.dims(value)))
        compute = self._root if node.op_type == "Sqrt" else _POINTWISE.get(node.op_type)
        if compute is None:
            raise NearMiss(_OTHER_FORMULA)
        terms = [self._read(operand(node, index)) for index in range(len(node.inputs))]
        formulas = [term.formula for term in terms]
        if node.op_type == "Pow" and formulas[1] in (sympy.S.Half, -sympy.S.Half):
            formulas = [self._root(formulas[0]), 2 * formulas[1]]
        formula = compute(*formulas)
        if isinstance(formula, sympy.Expr):
            formula = sympy.expand(formula)
        return _Term(formula, frozenset().union(*(term.axes for term in terms)))

    def _spanned(self, dims: SymbolicShape | None) -> frozenset[int]:
        if dims is None or len(dims) > len(self._dims):
            raise NearMiss("the shape of one of its operands is unknown or too large")
        sizes = dict(enumerate(dims, len(self._dims) - len(dims)))
        axes = frozenset(axis for axis, size in sizes.items() if size != 1)
        if any(sizes[axis] != self._dims[axis] for axis in axes):
            raise NearMiss("one of its operands has another shape than its input")
        return axes

    def _runs_along_channels(self, value: ir.Value) -> bool:
        """Whether it has one entry for each group, or for each channel."""
        axes = self._spanned(self._facts.dims(value))
        whole = (self._channel_axes[:1], self._channel_axes)
        return any(axes == {axis for axis in some if self._dims[axis] != 1} for some in whole)

    def _constant(self, array: Array) -> _Term:
        axes = self._spanned(array.shape)
        if (array == array.flat[0]).all():
            return _Term(_number(array.flat[0]), axes)
        if not axes <= set(self._channel_axes):
            raise NearMiss("its scale or bias does not run along the channels")
        shape = [int(size) if i in self._channel_axes else 1 for i, size in enumerate(self._dims)]
        symbol = sympy.Symbol(f"parameter{len(self._parameters)}", real=True)
        self._parameters[symbol] = np.broadcast_to(array.astype(np.float64), shape)
        return _Term(symbol, axes)

    def _reduce(self, node: ir.Node) -> _Term:
        axes, term = _axes(node, len(self._dims), self._facts), self._read(operand(node, 0))
        if axes != self._reduced or not attribute(node, "keepdims", 1):
            raise NearMiss("its mean and its variance are taken over different axes")
        formula = term.formula
        polynomial = formula.as_poly(_ELEMENT)
        if (
            polynomial is None
            or polynomial.degree() > 2
            or formula.has(*self._parameters, *self._given)
        ):
            raise NearMiss(_OTHER_FORMULA)
        moments = (1, _MEAN, _VARIANCE + _MEAN**2)
        mean = sum(polynomial.nth(power) * moment for power, moment in enumerate(moments))
        summed = axes & term.axes if node.op_type == "ReduceSum" else ()
        count = sympy.Mul(*(self._dims[axis] for axis in summed))
        return _Term(sympy.expand(count * mean), term.axes - axes)

    def _root(self, formula: Any) -> Any:
        epsilon = formula - _VARIANCE
        if not epsilon.is_Rational or epsilon < 0 or self._epsilon not in (None, float(epsilon)):
            raise NearMiss(_OTHER_FORMULA)
        self._epsilon = float(epsilon)
        return _DEVIATION


def _power(base: Any, exponent: Any) -> Any:
    if exponent not in (-1, 1, 2):
        raise NearMiss(_OTHER_FORMULA)
    return base**exponent


def _number(entry: Any) -> Any:
    if not np.isfinite(float(entry)):
        raise NearMiss(_OTHER_FORMULA)
    return sympy.Rational(float(entry))


def _filling(value: ir.Value) -> Array:
    """The one number in a tensor of a dynamic shape, such as a mask of ones."""
    node = value.producer()
    while node is not None and is_op(node, "Reshape"):
        node = operand(node, 0).producer()
    if node is None or not is_op(node, "ConstantOfShape"):
        raise NearMiss(_OTHER_FORMULA)
    return fill_value(node)

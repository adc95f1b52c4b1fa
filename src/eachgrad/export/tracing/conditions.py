"""Conditions on the inputs' sizes, and the nodes with which a file refuses other sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
import sympy
from torch import Tensor

from eachgrad.export.editing import Names, Splice
from eachgrad.export.tracing.branches import Decision

_JOINS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "And": "Min", "Or": "Max"}
# Each relation's operator, and whether it is negated.
_RELATIONS = {
    "Equality": ("Equal", False),
    "Unequality": ("Equal", True),
    "StrictLessThan": ("Less", False),
    "GreaterThan": ("Less", True),
    "StrictGreaterThan": ("Greater", False),
    "LessThan": ("Greater", True),
}
_QUOTIENTS, _REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")
_KNOWN = {*_JOINS, *_RELATIONS, *_QUOTIENTS, *_REMAINDERS, "Not"}


@dataclass(frozen=True)
class Conditions:
    by_line: Mapping[str, Sequence[Any]]
    axes: Mapping[Any, tuple[int, int]]  # Each symbol's input and axis.

    @classmethod
    def of(
        cls,
        decisions: Iterable[Decision],
        axes: Mapping[Any, tuple[int, int]],
        sizes: Sequence[Sequence[Any]],
        traced: Sequence[Tensor],
    ) -> "Conditions":
        """Without those that the file's fixed ``sizes`` settle."""
        fixed = {s: sizes[i][a] for s, (i, a) in axes.items() if type(sizes[i][a]) is int}
        by_line: dict[str, dict[Any, None]] = {}
        for decision in decisions:
            formulas = [decision.condition.subs(fixed)]
            if not formulas[0].free_symbols or formulas[0].free_symbols - axes.keys():
                continue
            if not all(map(_is_known, sympy.preorder_traversal(formulas[0]))):
                # Floats may round otherwise in a runtime, so take only the sizes that were traced.
                symbols = sorted(formulas[0].free_symbols, key=axes.__getitem__)
                formulas = [sympy.Eq(s, traced[axes[s][0]].shape[axes[s][1]]) for s in symbols]
            by_line.setdefault(decision.line, {}).update(dict.fromkeys(formulas))
        return cls({line: list(formulas) for line, formulas in by_line.items()}, axes)

    @property
    def formulas(self) -> list[Any]:
        return [formula for formulas in self.by_line.values() for formula in formulas]

    def sizes_in(self, shapes: Sequence[Sequence[int]]) -> dict[Any, int]:
        return {symbol: shapes[i][a] for symbol, (i, a) in self.axes.items()}

    def hold_for(self, inputs: Sequence[Tensor]) -> bool:
        sizes = self.sizes_in([x.shape for x in inputs])
        return all(formula.subs(sizes) for formula in self.formulas)

    def described(self, names: Sequence[str]) -> dict[str, str]:
        """By line, in Python's words."""
        words = {s: sympy.Symbol(f"{names[i]}.shape[{a}]") for s, (i, a) in self.axes.items()}
        return {
            line: " and ".join(_text(formula, words) for formula in formulas)
            for line, formulas in self.by_line.items()
        }

    def enforce(self, model: ir.Model) -> None:
        """ONNX has no assertion, so the inputs pass nodes that are an error at any other size.

        There are two: an index out of range, which a GPU need not check, and a negative size.
        Optimisers would remove a Reshape that cannot fit.
        """
        graph = model.graph
        if not self.by_line:
            return
        uses = {x: list(x.uses()) for x in graph.inputs if x.shape and not x.shape.is_static()}
        names, first = Names(model), graph[0]
        splice = Splice(first, names, "sizes")
        sizes = {
            symbol: splice.op("Shape", graph.inputs[i], start=a, end=a + 1)
            for symbol, (i, a) in self.axes.items()
            if any(formula.has(symbol) for formula in self.formulas)
        }
        holds = _joined(splice, "Min", [_written(splice, sizes, f) for f in self.formulas])
        fails = splice.op("Sub", splice.ints("one", [1]), holds)
        # A runtime's message names the node.
        described = self.described([str(value.name) for value in graph.inputs]).values()
        named = Splice(first, names, f"needs {' and '.join(described)}")
        one = named.op("GatherElements", splice.ints("one", [1]), fails)
        size = splice.op("Sub", one, splice.op("Mul", fails, splice.ints("three", [3])))
        for x, users in uses.items():
            ones = splice.ints("ones", [1] * (len(x.shape or ()) - 1))
            checked = splice.op("Expand", x, splice.op("Concat", size, ones, axis=0))
            checked.type, checked.shape = x.type, x.shape
            for user in users:
                user.node.replace_input_with(user.idx, checked)


def _is_known(formula: Any) -> bool:
    return bool(formula.is_Integer or formula.is_Symbol) or type(formula).__name__ in _KNOWN


def _text(formula: Any, words: Mapping[Any, Any]) -> str:
    if formula in words or formula.is_Integer:
        return str(words.get(formula, formula))
    kind, parts = type(formula).__name__, [_text(part, words) for part in formula.args]
    if kind in _RELATIONS:
        return f" {formula.rel_op} ".join(parts)
    signs = {"Add": "+", "Mul": "*", "And": "and", "Or": "or"}
    signs |= dict.fromkeys(_QUOTIENTS, "//") | dict.fromkeys(_REMAINDERS, "%")
    inside = f" {signs[kind]} " if kind in signs else ", "
    return f"{'' if kind in signs else kind.lower()}({inside.join(parts)})"


def _joined(splice: Splice, operator: str, values: Sequence[ir.Value]) -> ir.Value:
    return reduce(partial(splice.op, operator), values)


def _written(splice: Splice, sizes: Mapping[Any, ir.Value], formula: Any) -> ir.Value:
    """One int64, with 1 and 0 for true and false."""
    if formula.is_Symbol or formula.is_Integer:
        return sizes[formula] if formula.is_Symbol else splice.ints("number", [int(formula)])
    kind, parts = type(formula).__name__, [_written(splice, sizes, part) for part in formula.args]
    if kind in _JOINS:
        return _joined(splice, _JOINS[kind], parts)
    if kind in (*_QUOTIENTS, *_REMAINDERS):
        rest = splice.op("Mod", *parts)  # It has the divisor's sign, and Div rounds to zero.
        if kind in _REMAINDERS:
            return rest
        return splice.op("Div", splice.op("Sub", parts[0], rest), parts[1])
    truth, negated = parts[0], True
    if kind in _RELATIONS:
        operator, negated = _RELATIONS[kind]
        truth = splice.op("Cast", splice.op(operator, *parts), to=int(ir.DataType.INT64))
    return splice.op("Sub", splice.ints("one", [1]), truth) if negated else truth

"""Which of a model's branches on a size limit the inputs for which its trace is right.

Many only check an input, choose a memory layout, or skip work that would change nothing.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import sympy
import torch
from torch import Tensor

from eachgrad.export.tracing.branches import Decision, Decisions, Instruction, compute_alike
from eachgrad.export.tracing.calling import FlatModel
from eachgrad.export.tracing.capture import Capture, traced
from eachgrad.export.tracing.conditions import Conditions
from eachgrad.export.tracing.sizes import InputShapes, resized, shapes_with

# An input on the other side of a branch may have this many times the example's values, or so many.
_GROWTH, _SMALL = 4, 2**16


def conditions_of(model: FlatModel, captured: Capture) -> Conditions:
    """What the sizes must satisfy. Call it under ``tracing_mode``, before any rewriting."""
    coverage, made = _Coverage(model, captured), captured.decisions.made
    harmless = set(filter(coverage.is_harmless, coverage.turns))
    return coverage.conditions([decision for decision in made if decision.place not in harmless])


class _Coverage:
    def __init__(self, model: FlatModel, captured: Capture) -> None:
        self._model, self._captured, self._made = model, captured, captured.decisions.made
        self.turns = Counter(one.place for one in self._made if one.place is not None)
        self._verdicts: dict[InputShapes, bool | None] = {}

    def conditions(self, decisions: Sequence[Decision]) -> Conditions:
        captured = self._captured
        return Conditions.of(decisions, captured.decisions.axes, captured.sizes, captured.inputs)

    def is_harmless(self, place: Instruction) -> bool:
        """Trace the other side. If that is another program, try sizes that lead there."""
        own = self.conditions([one for one in self._made if one.place == place])
        if not own.formulas:
            return True
        captured, turned = self._captured, Decisions(place, self.turns[place])
        try:
            other = traced(self._model, captured.inputs, captured.axes, turned)
        except Exception as error:  # The example's sizes need not suit the other side.
            if turned.is_rejection(error):
                return True
        else:
            if compute_alike(captured.program, other):
                # A new branch, such as the second half of an `and`, may yet lead elsewhere.
                return all(one.place is None or one.place in self.turns for one in turned.made)
        return all(self._agrees_beyond(formula, own) for formula in own.formulas)

    def _agrees_beyond(self, formula: Any, own: Conditions) -> bool:
        verdicts = set()
        for shapes in self._nearby(formula):
            if not formula.subs(own.sizes_in(shapes)):
                verdicts.add(self._verdict(shapes))
                if False in verdicts:
                    return False
        return True in verdicts

    def _nearby(self, formula: Any) -> Iterator[InputShapes]:
        """With one size changed: in all the inputs that share it, and in one alone."""
        captured = self._captured
        example = tuple(tuple(x.shape) for x in captured.inputs)
        room = max(_GROWTH * sum(map(prod, example)), _SMALL)
        limits = [abs(int(number)) for number in formula.atoms(sympy.Integer)]
        for index, axis in sorted(captured.decisions.axes[s] for s in formula.free_symbols):
            size, shared = example[index][axis], captured.sizes[index][axis]
            values = {1, size // 2, size + 1, 2 * size, *limits, *(2 * limit for limit in limits)}
            for value in sorted(values - {0, size}):
                alone = [list(shape) for shape in example]
                alone[index][axis] = value
                for shapes in (
                    shapes_with(captured.inputs, captured.sizes, {shared: value}),
                    tuple(map(tuple, alone)),
                ):
                    if sum(map(prod, shapes)) <= room:
                        yield shapes

    def _verdict(self, shapes: InputShapes) -> bool | None:
        """Whether the program gives the model's results there, or None if the model has none."""
        if shapes not in self._verdicts:
            self._verdicts[shapes] = self._compare(resized(self._captured.inputs, shapes))
        return self._verdicts[shapes]

    def _compare(self, inputs: list[Tensor]) -> bool | None:
        try:
            expected = self._model([x.clone() for x in inputs])
        except Exception:  # A model may reject a size in any way.
            return None
        try:
            program = self._captured.program.module(check_guards=False)
            # Not a call, whose hook would check the sizes.
            torch.testing.assert_close(program.forward([x.clone() for x in inputs]), expected)
        except Exception:
            return False
        return True

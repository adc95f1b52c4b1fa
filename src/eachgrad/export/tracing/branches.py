"""What a trace takes for granted about the sizes, because Python code asked for their values.

``torch.export`` keeps the example's side of a branch, and the value of a size that became a plain
number. Its own guards also hold what its kernels merely preferred, so these are noted here.
"""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from eachgrad import internals

Instruction: TypeAlias = tuple[CodeType, int]  # One instruction.

_TORCH = os.path.dirname(torch.__file__) + os.sep
_INTERNALS = (_TORCH + "_", _TORCH + "fx")
_COPIES = ("aten::contiguous", "aten::clone", "aten::alias")


@dataclass(frozen=True)
class Decision:
    condition: Any  # A SymPy formula that was true of the example.
    place: Instruction | None  # Of a branch; None for a size that became a number.
    line: str


class Decisions:
    """Those of one trace. The first ``turns`` of them at ``turned`` are made the other way."""

    def __init__(self, turned: Instruction | None = None, turns: int = 0) -> None:
        self.made: list[Decision] = []
        self.axes: dict[Any, tuple[int, int]] = {}  # Each symbol's input and axis.
        self._turned, self._turns = turned, turns
        self._just_turned = False

    def watch(self, inputs: Sequence[Tensor]) -> None:
        """Listen to the shape environment of these fake inputs, which is the trace's own."""
        sizes: dict[tuple[int, int], Any] = {
            (i, a): s for i, x in enumerate(inputs) for a, s in enumerate(x.shape)
        }
        symbolic = {at: size.node for at, size in sizes.items() if isinstance(size, torch.SymInt)}
        self.axes |= {internals.symbol_of(node): at for at, node in symbolic.items()}
        for environment in {node.shape_env for node in symbolic.values()}:
            evaluate = environment.evaluate_sym_node
            environment.evaluate_sym_node = lambda *a, f=evaluate, **k: self._decide(f, *a, **k)

    def is_rejection(self, error: BaseException) -> bool:
        """Whether the model's own code raised, with no decision since the turned one."""
        file = traceback.extract_tb(error.__traceback__)[-1].filename
        return self._just_turned and not file.startswith(_TORCH)

    def _decide(self, evaluate: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        formula, (frame, is_direct) = node.expr, _asking(sys._getframe(2))
        if not formula.free_symbols or (node.pytype is bool and not is_direct):
            return evaluate(node, *args, **kwargs)
        place = (frame.f_code, frame.f_lasti) if node.pytype is bool else None
        self._just_turned = bool(self._turns) and place == self._turned
        if self._just_turned:
            self._turns -= 1
            return not node.hint
        value = evaluate(node, *args, **kwargs)
        if place is None:
            condition = sympy.Eq(formula, value, evaluate=False)
        else:
            condition = formula if value else sympy.Not(formula)
        line = f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        self.made.append(Decision(condition, place, line))
        return value


def _asking(frame: FrameType) -> tuple[FrameType, bool]:
    """The nearest frame outside torch, and whether it asked for a truth value itself."""
    is_direct = False
    while frame.f_back is not None and _is_torchs(frame, frame.f_back):
        is_direct, frame = frame.f_code.co_name == "__bool__", frame.f_back
    return frame, is_direct


def _is_torchs(frame: FrameType, caller: FrameType) -> bool:
    """Code that torch generates has no file, and only its internals call it."""
    file, calling = frame.f_code.co_filename, caller.f_code.co_filename
    return file.startswith(_TORCH) or (file.startswith("<") and calling.startswith(_INTERNALS))


def compute_alike(first: ExportedProgram, second: ExportedProgram) -> bool:
    """Whether they are the same program, but for copies and memory layouts."""
    constants = [list(program.constants.values()) for program in (first, second)]
    return (
        list(_steps(first)) == list(_steps(second))
        and len(constants[0]) == len(constants[1])
        and all(map(_equal, *constants))
    )


def _equal(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return torch.equal(first, second) if are_tensors else first is second


def _is_whole_slice(node: fx.Node) -> bool:
    """Indexing leaves one behind, or not, by what is known of the size."""
    return node.target is torch.ops.aten.slice.Tensor and node.args[2:] == (0, sys.maxsize)


def _steps(program: ExportedProgram) -> Iterator[str]:
    for module in program.graph_module.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        names: dict[fx.Node, str] = {}
        steps = 0
        for node in module.graph.nodes:
            value, schema = node.meta.get("val"), internals.schema(node.target)
            if isinstance(value, (torch.SymInt, torch.SymBool, torch.SymFloat)):
                names[node] = str(value)
            elif schema is not None and (schema.name in _COPIES or _is_whole_slice(node)):
                names[node] = names[node.all_input_nodes[0]]
            elif schema is None or "assert" not in schema.name:
                names[node], steps = f"%{steps}", steps + 1
                yield f"{node.target}{fx.map_arg((node.args, node.kwargs), names.get)}"

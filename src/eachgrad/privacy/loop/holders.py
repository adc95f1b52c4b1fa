"""Where the user's source may pass a number on: through variables, fields and calls.

A *holder* is a variable or a function's result, and then any attributes, keys or places in a tuple.
Order and conditions are ignored, and a function is known by its name alone.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from eachgrad.privacy.flow.places import SourceLine
from eachgrad.privacy.loop import source

Holder = tuple[object, ...]

_COUNTS = ("len", "size", "numel")  # Any other call on a line that reads a value may be the read.
_LONGEST = 4


class _Assignment(NamedTuple):
    line: SourceLine
    source: Holder
    target: Holder
    is_alias: bool  # Whether both then name one object, with the same fields.


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _field(node: ast.AST | None) -> Holder:
    return (node.value,) if isinstance(node, ast.Constant) and isinstance(node.value, str) else ()


class Flows:
    """The moves in some files. What their ``tensor_lines`` assign is a tensor, not a number."""

    def __init__(self, trees: dict[str, ast.Module], tensor_lines: frozenset[SourceLine]) -> None:
        self._files = {node: path for path, tree in trees.items() for node in ast.walk(tree)}
        self._functions: dict[str, list[ast.FunctionDef]] = {}
        self._scopes: dict[ast.Name, ast.AST] = {}
        self._classes: dict[ast.AST, ast.AST] = {}
        for node in self._files:  # Outer functions come first, so inner ones overrule them.
            if isinstance(node, ast.FunctionDef):
                self._functions.setdefault(node.name, []).append(node)
                self._scopes |= dict.fromkeys(_own_names(node), node)
        for node in self._files:  # All the methods of a class have one self.
            if isinstance(node, ast.ClassDef):
                selves = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == "self")
                self._scopes |= dict.fromkeys(selves, node)
                self._classes |= dict.fromkeys(node.body, node)
        self._moves = [move for node in self._files for move in self._moves_of(node)]
        self._tensor_lines = tensor_lines
        self._reached: dict[SourceLine, set[Holder]] = {}

    def reaches_line(self, read: SourceLine, line: SourceLine) -> bool:
        """Whether ``line`` may use something that is computed from the number read at ``read``."""
        statement = source.enclosing(line)[-1:]
        parts = (part for node in statement for part in ast.iter_child_nodes(node))
        used = (x for part in parts if isinstance(part, ast.expr) for x in self._loaded(part))
        return any(_is_within(holder, self._from(read) - {(read,)}) for holder in used)

    def reaches_field(self, read: SourceLine, name: str) -> bool:
        return any(holder[-1] == name for holder in self._from(read))

    def _from(self, read: SourceLine) -> set[Holder]:
        if read not in self._reached:
            lines = self._tensor_lines - {read}
            tensors = {move.target for move in self._moves if move.line in lines}
            found: set[Holder] = {(read,)}
            while new := {x for m in self._moves for x in _moved(m, found)} - tensors - found:
                found |= new
            self._reached[read] = found
        return self._reached[read]

    def _holder(self, node: ast.AST) -> Holder | None:
        if isinstance(node, ast.Name):
            return ((self._scopes.get(node, self._files[node]), node.id),)
        if isinstance(node, ast.Call) and _name_of(node) in self._functions:
            return (("result", _name_of(node)),)
        if isinstance(node, ast.Attribute):
            base, field = self._holder(node.value), (node.attr,)
        elif isinstance(node, ast.Subscript):
            base, field = self._holder(node.value), _field(node.slice)  # type: ignore[assignment]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            is_lookup = node.func.attr in ("get", "pop", "setdefault")
            base = self._holder(node.func.value) if is_lookup else None
            field = _field(node.args[0])  # type: ignore[assignment]
        else:
            return None
        return None if base is None else base + field

    def _loaded(self, node: ast.AST) -> Iterator[Holder]:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return
        if (holder := self._holder(node)) is not None:
            yield holder
            return
        if isinstance(node, ast.Call) and _name_of(node) not in _COUNTS:
            yield from (((self._files[node], n),) for n in (node.lineno, node.end_lineno))
        for child in ast.iter_child_nodes(node):
            yield from self._loaded(child)

    def _moves_of(self, node: ast.AST) -> Iterator[_Assignment]:
        if isinstance(node, ast.FunctionDef):
            for part in ast.walk(node):
                if isinstance(part, ast.Return | ast.Yield) and part.value is not None:
                    yield from self._into((("result", node.name),), part.value)
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                yield from self._assigned(target, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield from self._assigned(node.target, node.value)
        elif isinstance(node, ast.Call):
            for function in self._functions.get(_name_of(node), ()):
                yield from self._passed(node, function)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            # Another package's method may fill its object, as append does.
            owner = getattr(call.func, "value", None)
            is_own = _name_of(call) in self._functions or getattr(owner, "id", "") == "self"
            for value in call.args if owner and not is_own else ():
                yield from self._assigned(owner, value)

    def _passed(self, call: ast.Call, function: ast.FunctionDef) -> Iterator[_Assignment]:
        names, values = [arg.arg for arg in function.args.args], call.args
        if names[:1] == ["self"]:
            values = [getattr(call.func, "value", call.func), *values]
        named = [(keyword.arg, keyword.value) for keyword in call.keywords]
        for name, value in (*zip(names, values, strict=False), *named):
            scope = self._classes.get(function) if name == "self" else function
            yield from self._into(((scope, name),), value)

    def _assigned(self, target: Any, value: ast.expr) -> Iterator[_Assignment]:
        if not isinstance(target, ast.Tuple):
            if (holder := self._holder(target)) is not None:
                yield from self._into(holder, value)
            return
        whole = (target,)
        yield from self._into(whole, value)
        for place, part in enumerate(target.elts):
            if (holder := self._holder(part)) is not None:
                yield _Assignment((self._files[part], part.lineno), (*whole, place), holder, True)

    def _into(self, target: Holder, value: ast.expr) -> Iterator[_Assignment]:
        fields: Iterable[tuple[Holder, ast.expr]] = ()
        if isinstance(value, ast.Tuple):
            fields = (((place,), part) for place, part in enumerate(value.elts))
        elif isinstance(value, ast.Dict):
            fields = zip(map(_field, value.keys), value.values, strict=True)
        else:
            line, is_alias = (self._files[value], value.lineno), self._holder(value) is not None
            yield from (
                _Assignment(line, holder, target, is_alias) for holder in self._loaded(value)
            )
        for field, part in fields:
            yield from self._into(target + field, part)


def _own_names(function: ast.FunctionDef) -> list[ast.Name]:
    inside = list(ast.walk(function))
    names = [node for node in inside if isinstance(node, ast.Name)]
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in function.body:
        own -= set(node.names) if isinstance(node, ast.Global | ast.Nonlocal) else set()
    return [name for name in names if name.id in own]


def _is_within(holder: Holder, found: set[Holder]) -> bool:
    return any(holder[:end] in found for end in range(1, len(holder) + 1))


def _moved(move: _Assignment, found: set[Holder]) -> Iterator[Holder]:
    if _is_within(move.source, found):
        yield move.target
    for old, new in ((move.source, move.target), (move.target, move.source))[: 2 * move.is_alias]:
        fields = (x[len(old) :] for x in found if len(x) > len(old) and x[: len(old)] == old)
        yield from (new + field for field in fields if len(new + field) <= _LONGEST)


@lru_cache(maxsize=64)
def flows(lines: frozenset[SourceLine], tensor_lines: frozenset[SourceLine]) -> Flows:
    """For the files of all these lines."""
    found = ((line[0], source.enclosing(line)) for line in lines | tensor_lines)
    trees = {path: around[0] for path, around in found if around}
    return Flows(trees, tensor_lines)  # type: ignore[arg-type]

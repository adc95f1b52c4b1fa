"""What the user's source says about a line. Without the source, it gives the cautious answer."""

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache

from eachgrad.privacy.flow.places import SourceLine

_BRANCHES = (ast.If, ast.IfExp, ast.While)
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.Constant)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def is_in_for_statement() -> bool:
    """Whether a ``for`` is asking the running generator, which it will then close when it ends."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:
        return None


def _covers(node: ast.AST, number: int) -> bool:
    return getattr(node, "lineno", 0) <= number <= (getattr(node, "end_lineno", None) or 0)


@lru_cache(maxsize=4096)
def enclosing(line: SourceLine) -> list[ast.AST]:
    """The module, and each statement around the line, outermost first."""
    tree = _parsed("".join(linecache.getlines(line[0])))
    around = (
        [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and _covers(n, line[1])]
        if tree
        else []
    )
    return [tree, *around] if tree and around else []


def own_nodes(line: SourceLine) -> Iterator[ast.AST]:
    """The parts of the line's statement, without the statements in its body."""
    for statement in enclosing(line)[-1:]:
        for child in ast.iter_child_nodes(statement):
            if not isinstance(child, ast.stmt):
                yield from ast.walk(child)


@lru_cache(maxsize=4096)
def literals(line: SourceLine) -> frozenset[float]:
    """The numbers that are written out in the expressions that start on the line."""
    starts = (node for node in own_nodes(line) if getattr(node, "lineno", 0) == line[1])
    parts = (part for node in starts if isinstance(node, _OPERATIONS) for part in ast.walk(node))
    values = [part.value for part in parts if isinstance(part, ast.Constant)]
    return frozenset(sign * x for x in values if isinstance(x, int | float) for sign in (1, -1))


def _only_raises(node: ast.AST) -> bool:
    is_guard = isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], ast.Raise)
    return is_guard or isinstance(node, ast.Assert)


def is_assertion(line: SourceLine) -> bool:
    return any(map(_only_raises, enclosing(line)[-1:]))


def _conditions(scope: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(scope):
        if isinstance(node, _BRANCHES) and not _only_raises(node):
            yield node.test
        elif isinstance(node, ast.BoolOp):
            yield node


def _names(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    found = (n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, use))
    return set(map(ast.unparse, found))


def _filled(nodes: Iterable[ast.AST]) -> list[ast.expr]:
    return [n.value for n in nodes if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store)]


def _holders(line: SourceLine) -> set[str]:
    """The names that a line assigns, or whose objects it fills, as ``log.append(x)`` does."""
    nodes = list(own_nodes(line))
    filled = _filled(nodes)
    for statement in enclosing(line)[-1:]:
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            filled += [call.func.value] if isinstance(call.func, ast.Attribute) else []
    return _names(nodes, ast.Store) | set(map(ast.unparse, filled)) - {"self"}


@lru_cache(maxsize=4096)
def share_a_function(line: SourceLine, other: SourceLine) -> bool:
    first, second = ([n for n in enclosing(x) if isinstance(n, _SCOPES)] for x in (line, other))
    return bool(first) and first == second and enclosing(line)[-1] is not enclosing(other)[-1]


@lru_cache(maxsize=4096)
def sets_attribute(line: SourceLine) -> bool:
    """Whether the line sets an attribute, which other code may read. Adding to a total is not."""
    is_assignment = any(isinstance(node, ast.Assign) for node in enclosing(line)[-1:])
    return is_assignment and any("." in name for name in _names(own_nodes(line), ast.Store))


@lru_cache(maxsize=4096)
def feeds(line: SourceLine, other: SourceLine, tensor_lines: frozenset[SourceLine]) -> bool:
    """Whether ``other`` reads a name that Python computes from what ``line`` assigns.

    Assignments on ``tensor_lines`` make tensors, so a Python value goes no further through them.
    """
    around = enclosing(line)
    if not around or line[0] != other[0] or line in tensor_lines:
        return False
    scope = next(node for node in reversed(around[:-1]) if isinstance(node, _SCOPES))
    statements = [
        (_names(ast.walk(node), ast.Load), _names(ast.walk(node), ast.Store))
        for node in ast.walk(scope)
        if isinstance(node, ast.Assign | ast.AugAssign)
        and (line[0], node.lineno) not in tensor_lines
    ]
    names = _holders(line)
    for _ in statements:
        names = names.union(*(stored for loaded, stored in statements if loaded & names))
    return bool(names & _names(own_nodes(other), ast.Load))


@lru_cache(maxsize=4096)
def is_changed_in_place(line: SourceLine) -> bool:
    """Whether a later line writes into what this one assigns, as ``a /= 2`` and ``a[0] = 1`` do."""
    scopes = [node for node in enclosing(line) if isinstance(node, _SCOPES)]
    later = [n for s in scopes[-1:] for n in ast.walk(s) if getattr(n, "lineno", 0) > line[1]]
    targets = [n.target for n in later if isinstance(n, ast.AugAssign)] + _filled(later)
    is_assignment = any(isinstance(node, ast.Assign) for node in enclosing(line)[-1:])
    assigned = _names(own_nodes(line), ast.Store)
    return is_assignment and not assigned.isdisjoint(map(ast.unparse, targets))


@lru_cache(maxsize=4096)
def computes_with_a_length(line: SourceLine) -> bool:
    """Whether the line does arithmetic on a batch's length, as ``len(x) / size`` does."""
    sums = (ast.unparse(node) for node in own_nodes(line) if isinstance(node, ast.BinOp))
    return any(length in text for text in sums for length in ("len(", ".size(0)", ".shape[0]"))


@lru_cache(maxsize=4096)
def may_branch(line: SourceLine, until: int | None) -> bool:
    """Whether a condition reads what the line computes, there or by name before line ``until``."""
    around = enclosing(line)
    if not around:
        return True
    scope = next(node for node in reversed(around[:-1]) if isinstance(node, _SCOPES))
    names = {
        n.id for n in own_nodes(line) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }
    return any(
        (_covers(test, line[1]) and any(isinstance(node, ast.Call) for node in ast.walk(test)))
        or (
            line[1] < test.lineno <= (until or test.lineno)
            and any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(test))
        )
        for test in _conditions(scope)
    )


@lru_cache(maxsize=4096)
def is_conditional(line: SourceLine, since: SourceLine) -> bool:
    """Whether the line runs under a condition that was not already decided at ``since``."""
    decided = enclosing(since)
    branches = [*enclosing(line), *own_nodes(line)]
    return not branches or any(isinstance(n, _BRANCHES) and n not in decided for n in branches)

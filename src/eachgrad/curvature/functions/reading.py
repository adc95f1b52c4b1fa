"""What a Function's forward pass keeps that was computed from its differentiable inputs.

Autograd has no record of it: a batch of data that was passed in, and ``x.cos()``, are both saved
as tensors without a graph. So the source is read. What it does not show to be constant varies.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

# Their results do not depend on a tensor's values.
_DESCRIPTIONS = frozenset(
    """
    device dim dtype finfo full_like len ndim new_full new_ones new_zeros numel ones_like rand_like
    randn_like shape size zeros_like
    """.split()  # noqa: SIM905
)
_CTX = "ctx"


class KeptPlaces:
    """Places are names, ``ctx.name``, and ``ctx[k]`` for the k-th saved tensor."""

    def __init__(self, function: Any, differentiable: Sequence[bool]) -> None:
        self._flows: list[tuple[str, ast.AST]] = []  # A place, and what is written there.
        self._varying: set[str] = set()
        self._locals: set[str] = set()
        self._arguments: set[str] = set()
        self.is_unread = False
        try:
            self._read(function, differentiable)
        except (OSError, TypeError, SyntaxError):  # As in a session typed at Python's prompt.
            self.is_unread = True
            self._varying.add(_CTX)
        while (
            found := {place for place, value in self._flows if self._varies(value)} - self._varying
        ):
            self._varying |= found

    def is_constant(self, place: str) -> bool:
        is_written = any(written == place for written, _ in self._flows)
        return is_written and self._varying.isdisjoint([place, _CTX])

    @property
    def leaks(self) -> bool:
        """Whether something that varies may have gone elsewhere, such as into a global."""
        return any(not place.startswith(("ctx.", "ctx[")) for place in self._varying - self._locals)

    def _read(self, function: Any, differentiable: Sequence[bool]) -> None:
        apart = function.setup_context is not torch.autograd.Function.setup_context
        source = inspect.getsource(function.setup_context if apart else function.forward)
        (tree,) = ast.parse(textwrap.dedent(source)).body
        if not isinstance(tree, ast.FunctionDef):
            raise TypeError
        names = [argument.arg for argument in tree.args.posonlyargs + tree.args.args]
        if len(names) < (3 if apart else 1):
            raise TypeError
        spelled: dict[str, ast.expr] = {names[0]: ast.Name(_CTX, ast.Load())}
        inputs = [] if apart else names[1:]
        if packed := names[1] if apart else tree.args.vararg and tree.args.vararg.arg:
            rest = [f"input {k}" for k in range(len(inputs), len(differentiable))]
            spelled[packed] = ast.Tuple([ast.Name(name, ast.Load()) for name in rest], ast.Load())
            inputs += rest
        self._varying.update(name for name, is_ in zip(inputs, differentiable, strict=False) if is_)
        self._varying.update(names[2:3] if apart else ())
        self._arguments.update(inputs)
        self._locals.update(self._varying)
        for node in ast.walk(_Spelling(spelled).visit(tree)):
            self._flows += self._writes(node)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._locals.add(node.id)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._locals.difference_update(node.names)

    def _writes(self, node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    yield from _assigned(target, value)
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
            ):
                yield from _assigned(target, value)
            case ast.Call(func=ast.Attribute(ast.Name("ctx"), "save_for_backward"), args=saved):
                for k, value in enumerate(saved):
                    is_placed = not any(isinstance(one, ast.Starred) for one in saved[: k + 1])
                    yield f"ctx[{k}]" if is_placed else _CTX, value
            case ast.Call(args=given) if _CTX in map(_place, given):
                yield _CTX, node  # A helper may put anything there.
            case ast.Call(func=ast.Attribute(owner, name)) if name.endswith("_"):
                yield from _written(owner, node)
            case ast.Call(keywords=keywords):
                for out in (keyword.value for keyword in keywords if keyword.arg == "out"):
                    yield from _written(out, node)
            case ast.Expr(ast.Call(func=func, args=given, keywords=keywords) as call):
                # A call made for its effect writes to its object, or to a buffer that it is given.
                place = _place(func.value) if isinstance(func, ast.Attribute) else None
                if place != _CTX:
                    buffers = {*map(_place, [*given, *(keyword.value for keyword in keywords)])}
                    places = buffers - self._arguments | {place}
                    yield from ((one, call) for one in places if one not in (None, "torch"))

    def _varies(self, value: ast.AST) -> bool:
        match value:
            case ast.Compare():
                return False  # It has no slope.
            case ast.Attribute(attr=name) | ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
                if name in _DESCRIPTIONS:
                    return False
                if "empty" in name:
                    return True  # Something will fill it.
        is_place = isinstance(value, (ast.Name, ast.Attribute))
        if is_place and _place(value) in self._varying:
            return True
        return any(map(self._varies, ast.iter_child_nodes(value)))


class _Spelling(ast.NodeTransformer):
    """Calls the context ``ctx``, and writes a tuple of inputs out."""

    def __init__(self, spelled: dict[str, ast.expr]) -> None:
        self._spelled = spelled

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._spelled.get(node.id, node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Subscript(ast.Tuple(items), ast.Constant(int(k))) if k < len(items):
                return items[k]
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr | list[ast.expr]:
        self.generic_visit(node)
        return node.value.elts if isinstance(node.value, ast.Tuple) else node


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, (ast.Tuple, ast.List)):
        values = value.elts if isinstance(value, ast.Tuple) else []
        starred = any(isinstance(part, ast.Starred) for part in target.elts + values)
        if starred or len(values) != len(target.elts):
            values = [value] * len(target.elts)
        for pair in zip(target.elts, values, strict=True):
            yield from _assigned(*pair)
    else:
        yield _place(target) or _CTX, value


def _written(buffer: ast.expr, call: ast.Call) -> Iterator[tuple[str, ast.AST]]:
    """For an operation in place, on a buffer or on a view of it."""
    while isinstance(buffer, ast.Call):
        buffer = buffer.func
    if (place := _place(buffer)) not in (None, "torch"):
        yield str(place), call


def _place(node: ast.AST) -> str | None:
    """The place that holds the value, or the object that it is a part of."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("ctx"), name):
            return f"ctx.{name}"
        case ast.Attribute(whole) | ast.Subscript(whole) | ast.Starred(whole):
            return _place(whole)
    return None

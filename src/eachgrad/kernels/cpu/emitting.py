"""Straight-line vector code, written as ordinary Python and called from Numba.

An `@unrolled` function runs once, at compile time, on symbols. Its Python loops, lists and
conditions leave no trace, so it can hold a tile in registers whatever the vector width.
Pointers carry that width in their type; kernels for several widths can live in one process.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

_Function = TypeVar("_Function", bound=Callable[..., Any])

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


class PointerType(types.CPointer):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes, self.addrspace = dtype, lanes, None
        types.Type.__init__(self, f"{dtype}x{lanes}*")

    @property
    def key(self) -> tuple[Any, int]:
        return self.dtype, self.lanes


register_model(VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(FLOAT, kind.lanes))
)
register_model(PointerType)(models.PointerModel)


def _binary(on_integers: str, on_floats: str, swapped: bool = False) -> Any:
    def apply(self: "Symbol", other: "Operand") -> "Symbol":
        if isinstance(other, Symbol) and isinstance(other.kind, VectorType):
            self = other.like(self)
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        if isinstance(self.kind, types.Integer):
            return self.holding(getattr(self.builder, on_integers)(a.value, b.value))
        return self.holding(getattr(self.builder, on_floats)(a.value, b.value, flags=["contract"]))

    return apply


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number, vector or pointer that is known only at run time."""

    context: Any
    builder: Any
    kind: Any  # its Numba type
    value: Any  # its LLVM value

    __radd__ = _binary("add", "fadd")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swapped=True)
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swapped=True)

    def __add__(self, other: "Operand") -> "Symbol":
        if isinstance(self.kind, PointerType):
            return self.holding(self.builder.gep(self.value, [self.scalar(other, types.int64)]))
        total: Symbol = self.__radd__(other)
        return total

    def __neg__(self) -> "Symbol":
        return self.holding(self.builder.fneg(self.value))

    @property
    def lanes(self) -> int:
        return int(self.kind.lanes)

    def holding(self, value: Any, kind: Any = None) -> "Symbol":
        return Symbol(self.context, self.builder, kind or self.kind, value)

    def scalar(self, number: "Operand", kind: Any) -> Any:
        """The LLVM value of `number`, converted to the Numba type `kind`."""
        if isinstance(number, Symbol):
            return self.context.cast(self.builder, number.value, number.kind, kind)
        return self.context.get_constant(kind, number)

    def integer(self, number: "Operand") -> "Symbol":
        return self.holding(self.scalar(number, types.int64), types.int64)

    def like(self, other: "Operand") -> "Symbol":
        """Convert `other` to this type. Beside a vector or a pointer, a number fills a vector."""
        if not isinstance(self.kind, VectorType | PointerType):
            return self.holding(self.scalar(other, self.kind))
        if isinstance(other, Symbol) and isinstance(other.kind, VectorType):
            return other
        empty = ir.VectorType(FLOAT, self.lanes)(None)
        first = self.builder.insert_element(empty, self.scalar(other, types.float32), INT32(0))
        vector = self.holding(first, VectorType(self.lanes))
        return vector.shuffled(vector, [0] * self.lanes)

    def shuffled(self, other: "Symbol", picks: Sequence[int]) -> "Symbol":
        """Lanes picked from this vector followed by `other`."""
        order = ir.VectorType(INT32, len(picks))(list(picks))
        value = self.builder.shuffle_vector(self.value, other.value, order)
        return self.holding(value, VectorType(len(picks)))

    def intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        """Call an LLVM intrinsic. A {} in `name` stands for this vector width's suffix."""
        kind = ir.FunctionType(result, [value.type for value in values])
        name = "llvm." + name.format(f"v{self.lanes}f32")
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, values)


Operand = Symbol | int | float


class Register:
    """A value that a `loop` updates."""

    def __init__(self, initial: Symbol) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once(initial.builder, initial.value.type)
        self.set(initial)

    def get(self) -> Symbol:
        return self._initial.holding(self._initial.builder.load(self._slot))

    def set(self, value: Symbol) -> None:
        value.builder.store(value.value, self._slot)


def loop(count: Symbol) -> Iterator[Symbol]:
    """A loop at run time, from 0 to `count`. Its body is emitted once."""
    with cgutils.for_range(count.builder, count.value) as running:
        yield count.holding(running.index)


def _symbols(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        parts = [_symbols(context, builder, *member) for member in members]
        return kind.instance_class(*parts) if isinstance(kind, types.BaseNamedTuple) else parts
    return Symbol(context, builder, kind, value)


def _result_kind(function: Callable[..., Any], kinds: Sequence[Any]) -> Any:
    """Run `function` into a throwaway module, to see what it returns."""
    from numba.core.registry import cpu_target

    context = cpu_target.target_context
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
    host = ir.Function(ir.Module(), signature, "trial")
    builder = ir.IRBuilder(host.append_basic_block())
    result = function(*(_symbols(context, builder, *p) for p in zip(kinds, host.args, strict=True)))
    if isinstance(result, int):
        return types.literal(result)
    return types.none if result is None else result.kind


def expose(
    name: Any, function: Callable[..., Any], patterns: Sequence[Sequence[Any]] | None = None
) -> None:
    """Make compiled calls of `name` emit `function`, for arguments of the given type classes."""
    known: dict[tuple[Any, ...], Any] = {}

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = name, patterns is None

        def generic(self, kinds: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            fitting = (
                len(p) == len(kinds) and all(map(isinstance, kinds, p)) for p in patterns or ()
            )
            if keywords or (patterns and not any(fitting)):
                return None
            if kinds not in known:
                known[kinds] = _result_kind(function, kinds)(*kinds)
            return known[kinds]

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        arguments = zip(signature.args, values, strict=True)
        result = function(*(_symbols(context, builder, *argument) for argument in arguments))
        if isinstance(result, int):
            return INT64(result)
        return context.get_dummy_value() if result is None else result.value

    infer_global(name, types.Function(Typing))
    for pattern in patterns or [[types.VarArg(types.Any)]]:
        lower_builtin(name, *pattern)(lower)


def unrolled(function: _Function) -> _Function:
    """Let kernels call `function`, which takes Symbols (literals arrive as Python values).

    It returns a Symbol, an int or None. Other unrolled functions call it as it is.
    """
    expose(function, function)
    return function


_MIXED = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        expose(getattr(operator, _prefix + _name), getattr(operator, _name), _MIXED)
expose(operator.neg, operator.neg, [(VectorType,)])

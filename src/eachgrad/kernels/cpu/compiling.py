"""Compile kernels with Numba on first use, cache them on disk, and run them on all threads."""

import ctypes
import hashlib
import inspect
import itertools
import logging
import os
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from eachgrad.kernels.cpu import cache
from eachgrad.kernels.cpu.emitting import INT64, PointerType
from eachgrad.kernels.cpu.threads import run_on_threads
from eachgrad.kernels.switch import vector_lanes

_LOG = logging.getLogger("eachgrad")
# No allocation, no exceptions and no Python wrappers: less to compile, and nothing needs the GIL.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
# A call's words: the next part to be claimed, the body's address, how many parts, the arguments.
_BODY, _PARTS = 1, 2

_kinds_by_name: dict[str, tuple[Any, ...]] = {}


class _Compiled(NamedTuple):
    entry: Any  # a C function of a call's words
    body: int  # its address
    owner: Any  # keeps the body's code loaded


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. It is compiled with them, and inlined."""
    return numba.njit(forceinline=True, **_INTERNAL)(function)


def routine(function: Callable[..., Any]) -> Any:
    """The same for a large function, which is inlined only if the compiler sees fit."""
    # Unlike njit, this does not compile again for each literal argument.
    return register_jitable(**_INTERNAL)(function)


@helper
def share(items: int, part: int, parts: int) -> tuple[int, int]:
    """The range of items that falls to one part."""
    return items * part // parts, items * (part + 1) // parts


class Kernel:
    """Decorates `function(part, parts, *arguments)`. Call the result as `(parts, *arguments)`.

    Each part runs once, on one of PyTorch's threads. A tensor arrives as a pointer to its first
    value, so its strides and bounds are the caller's business. Arguments may also be None, bools,
    ints, floats, and tuples (named or not) of ints. Each mix of types is compiled once.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._entries: dict[tuple[Any, ...], _Compiled] = {}

    def __call__(self, parts: int, *arguments: Any) -> None:
        words, key = [parts], [vector_lanes()]  # type: list[int], list[Any]
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not argument.is_cpu:
                    raise TypeError(f"A tuned kernel was given a tensor on {argument.device}.")
                words.append(argument.data_ptr())
                key.append(argument.dtype)
            elif isinstance(argument, tuple):
                words += argument
                key.append((type(argument), len(argument)))
            else:
                words.append(_bits(argument) if isinstance(argument, float) else argument or 0)
                key.append(type(argument))
        compiled = self._entries.get(tuple(key))
        if compiled is None:
            kinds = tuple(_kind(argument) for argument in arguments)
            with global_compiler_lock:  # another thread may be compiling the same kernel
                compiled = self._entries.get(tuple(key)) or self._compiled(kinds)
                self._entries[tuple(key)] = compiled
        block = (ctypes.c_int64 * (_PARTS + len(words)))(0, compiled.body, *words)
        run_on_threads(compiled.entry.address, ctypes.addressof(block), parts)

    def _compiled(self, kinds: tuple[Any, ...]) -> _Compiled:
        # Numba's cache watches only a function's own file, so the name stands for the rest.
        function = self._function
        digest = hashlib.sha256(f"{function.__module__}{kinds}".encode())
        for source in sorted(_source_files([function, share], set())):
            digest.update(Path(source).read_bytes())
        name = f"{function.__name__}_{digest.hexdigest()[:16]}"
        _kinds_by_name[name] = signature = (types.int64, types.int64, *kinds)
        body = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)

        # It calls the body by address: linking the two would optimise the body a second time.
        def entry(block: Any) -> None:
            part = claim(block)
            while part < block[_PARTS]:
                _call_body(name, part, block)
                part = claim(block)

        body.__qualname__, entry.__qualname__ = name, f"{name}_entry"
        with event.install_listener("numba:compile", _Announcer(function.__name__)):
            dispatcher = cache.compiled(numba.njit, body, [signature], _INTERNAL)
        result = dispatcher.overloads[signature]
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        pointer = types.CPointer(types.int64)
        return _Compiled(
            cache.compiled(numba.cfunc, entry, types.void(pointer), _OPTIONS), address, result
        )


class _Announcer(event.Listener):  # type: ignore[misc]
    """Says once that a kernel was not in the cache."""

    def __init__(self, name: str) -> None:
        self._name, self._said = name.strip("_"), False

    def on_start(self, _: Any) -> None:
        if not self._said:
            message = (
                "eachgrad: compiling the kernel %s for this CPU; later runs load it from a cache."
            )
            _LOG.warning(message, self._name)
        self._said = True

    def on_end(self, _: Any) -> None:
        """Numba requires this method."""


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _kind(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        name = "uint8" if argument.dtype == torch.bool else str(argument.dtype).split(".")[1]
        return PointerType(getattr(types, name), vector_lanes())
    if isinstance(argument, tuple):
        if hasattr(argument, "_fields"):
            return types.NamedUniTuple(types.int64, len(argument), type(argument))
        return types.UniTuple(types.int64, len(argument))
    return numba.typeof(argument)


def _source_files(values: Iterable[Any], found: set[str]) -> set[str]:
    """The files of these functions, and of all that they import from the same package."""
    for value in values:
        module = inspect.getmodule(getattr(value, "py_func", value))
        path = getattr(module, "__file__", None)
        if module is None or path is None or path in found or not os.path.isfile(path):
            continue
        found.add(path)
        if hasattr(module, "__path__"):
            continue  # A package holds whichever of its modules this process has imported.
        packages = (module.__name__.split(".")[0] + ".", f"{__package__}.")
        imported = (
            member
            for member in vars(sys.modules[module.__name__]).values()
            if getattr(inspect.getmodule(member), "__name__", "").startswith(packages)
        )
        _source_files(imported, found)
    return found


@intrinsic  # type: ignore[untyped-decorator]
def claim(typing: Any, block: Any) -> Any:
    """The next number of an int64 counter that threads share, so that a slowed one does less."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.atomic_rmw("add", values[0], INT64(1), "monotonic")

    return types.int64(block), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _call_body(typing: Any, name: Any, part: Any, block: Any) -> Any:
    """Unpack a call's arguments from its words, and call the kernel."""
    if not isinstance(name, types.StringLiteral):
        return None
    kinds = _kinds_by_name[name.literal_value]

    def emit(context: Any, builder: Any, _: Any, values: Sequence[Any]) -> Any:
        words = (builder.load(cgutils.gep(builder, values[2], i)) for i in itertools.count(_BODY))
        convention = context.call_conv
        shape = convention.get_function_type(types.none, kinds)
        body = builder.inttoptr(next(words), shape.as_pointer())
        arguments = [values[1], *(_unpacked(context, builder, kind, words) for kind in kinds[1:])]
        convention.call_function(builder, body, types.none, kinds, arguments)
        return context.get_dummy_value()

    return types.none(name, part, block), emit


def _unpacked(context: Any, builder: Any, kind: Any, words: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [next(words) for _ in kind])
    word = next(words)
    if isinstance(kind, PointerType):
        return builder.inttoptr(word, context.get_value_type(kind))
    if isinstance(kind, types.Float):
        return builder.bitcast(word, context.get_value_type(kind))
    if isinstance(kind, types.NoneType):
        return context.get_dummy_value()
    return context.cast(builder, word, types.int64, kind)

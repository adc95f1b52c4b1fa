"""Triton's interpreter, which runs kernels on CPU tensors with NumPy, and what it lacks."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  (`_patch_lang` looks for it here)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_interpreted = cache(interpreter.InterpretedFunction)
_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_convert, _dot, _patch_tensor = (
    interpreter._convert_float,
    _Builder.create_dot,
    interpreter._patch_lang_tensor,
)


def _converted(values, source, target, rounding):
    """It holds bfloat16 as integers, and converts them slowly and by cutting. A GPU rounds."""
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.astype(np.uint32) << 16
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()
    return _convert(values, source, target, rounding)


def _tensor_core_dot(builder, a, b, total, precision, *others):
    """It would multiply bfloat16's integers, and it ignores TF32, which cuts off 13 bits."""

    def factor(handle):
        if handle.dtype == tl.bfloat16:
            return _Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if handle.dtype == tl.float32 and precision.name == "TF32":
            return _Handle((handle.data.view(np.uint32) >> 13 << 13).view(np.float32), tl.float32)
        return _Handle(handle.data.astype(np.float32), tl.float32)

    return _dot(builder, factor(a), factor(b), total, precision, *others)


def _patch_tensor_for_numpy_2_4(tensor, scope):
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _run(kernel, *arguments, **options):
    with np.errstate(all="ignore"):
        return _interpreted(kernel.fn).run(*arguments, **options)


@cache
def _helper(function):
    return _interpreted(function).rewrite()


def _call(helper, *arguments, **more):
    return _helper(helper.fn)(*arguments, **more)


def _remembered(function, key):
    """Every operation works out types and shapes afresh, which takes longer than its arithmetic."""
    known = {}

    def quick(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments)
        return known[name]

    return quick


def _fields_from(initialise, kind):
    def fields(*arguments):
        initialise(made := object.__new__(kind), *arguments)
        return vars(made)

    return fields


_numpy_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
_tensor_fields = _remembered(
    _fields_from(tl.tensor.__init__, tl.tensor), lambda handle, type: type.name
)
_block_fields = _remembered(
    _fields_from(tl.block_type.__init__, tl.block_type),
    lambda element, shape: (element.name, *(getattr(size, "value", size) for size in shape)),
)


def _init_tensor(self, handle, type):
    vars(self).update(_tensor_fields(None, type), handle=handle, type=type, dtype=type.scalar)


def _init_block_type(self, element_ty, shape):
    vars(self).update(_block_fields(element_ty, shape), element_ty=element_ty)


@contextmanager
def interpreting():
    """As with TRITON_INTERPRET=1, which would have to be set before anything imports Triton."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(JITFunction, run=_run, __call__=_call))
        stack.enter_context(mock.patch.object(_Builder, "create_dot", _tensor_core_dot))
        builder = interpreter.interpreter_builder  # Its overflow checks take half of the time.
        options = replace(builder.options, sanitize_overflow=False)
        stack.enter_context(mock.patch.object(builder, "options", options))
        patches = {"_convert_float": _converted, "_patch_lang_tensor": _patch_tensor_for_numpy_2_4}
        stack.enter_context(mock.patch.multiple(interpreter, **patches))
        stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype))
        stack.enter_context(mock.patch.object(tl.tensor, "__init__", _init_tensor))
        stack.enter_context(mock.patch.object(tl.block_type, "__init__", _init_block_type))
        # The language is patched once here, and not at every launch and call of a helper.
        scope = interpreter._patch_lang(_call)
        stack.callback(scope.restore)
        stack.enter_context(mock.patch.multiple(interpreter, _patch_lang=lambda _: type(scope)()))
        yield

"""Kernels as torch's operators, so that a traced step holds each as one call.

A compiler cannot see into Numba or Triton, nor into a guard that looks at values. Outside a trace,
a kernel is called directly.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from eachgrad.kernels.full_precision import full_precision
from eachgrad.kernels.geometry import Geometry
from eachgrad.kernels.switch import is_traced

Arguments = ParamSpec("Arguments")

_LIBRARY = torch.library.Library("eachgrad", "FRAGMENT")
_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", Geometry: "int[]", str: "str", bool: "bool"}


def packed(geometry: Geometry) -> list[int]:
    settings = *geometry.stride, *geometry.padding, *geometry.dilation
    return [*geometry.weight_shape, *settings, geometry.groups]


@lru_cache(maxsize=1024)
def _unpacked(*numbers: int) -> Geometry:
    dims = (len(numbers) - 3) // 4
    settings = (numbers[2 + dims * n : 2 + dims * (n + 1)] for n in (1, 2, 3))
    stride, padding, dilation = map(tuple, settings)
    return Geometry(tuple(numbers[: 2 + dims]), stride, padding, dilation, numbers[-1])


def operator(
    name: str, like: Callable[..., Tensor], is_contiguous: bool = True
) -> Callable[[Callable[Arguments, Tensor]], Callable[Arguments, Tensor]]:
    """Make `eachgrad::name` of a kernel. From its arguments, `like` gives an empty result.

    The compiler may lay the arguments out as it likes, so unless the kernel has the very strides
    of `like`, its result is made contiguous.
    """

    def define(kernel: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
        signature = inspect.signature(kernel)
        schema = ", ".join(
            f"{_TYPES[p.annotation]} {p.name}" for p in signature.parameters.values()
        )
        _LIBRARY.define(f"{name}({schema}) -> Tensor", tags=[torch.Tag.flexible_layout])

        def called(function: Callable[..., Tensor], *given: Any) -> Tensor:
            return function(*(_unpacked(*x) if isinstance(x, list) else x for x in given))

        def real(*given: Any) -> Tensor:
            with full_precision:
                result = called(kernel, *given)
            result = result.contiguous() if is_contiguous else result
            return result.clone() if result.storage_offset() else result

        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"eachgrad::{name}", lambda *x: called(like, *x), lib=_LIBRARY)
        overload = getattr(torch.ops.eachgrad, name).default

        @wraps(kernel)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
            if not is_traced():
                return kernel(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            result: Tensor = overload(
                *(packed(x) if isinstance(x, Geometry) else x for x in bound.args)
            )
            return result

        return call

    return define


def wide_empty(shape: Sequence[int], *factors: Tensor) -> Tensor:
    """Of the dtype in which the factors' products are added up."""
    is_double = any(factor.dtype == torch.float64 for factor in factors)
    return factors[0].new_empty(shape, dtype=torch.float64 if is_double else torch.float32)


def _product(name: str, first: Tensor, second: Tensor) -> Tensor:
    result: Tensor = getattr(torch, name)(first, second)
    return result


exact_product = operator("exact_product", lambda *given: _product(*given).contiguous())(_product)
"""`mm`, `bmm` or `mv`, which no flag rounds to TF32 when the trace runs."""

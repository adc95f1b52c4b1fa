"""Planning and launching the matrix product, for processors on which torch's own is slow."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from eachgrad.kernels.cpu import pages
from eachgrad.kernels.cpu.matmul_sizes import SCRATCH, VECTORS, Product
from eachgrad.kernels.cpu.threads import scratch
from eachgrad.kernels.switch import vector_lanes

# Below these, packing and calling cost more than is saved. A tile is wide, so columns count less.
_LEAST_SIDE, _LEAST_WORK = 8, 1 << 21
_PACKING = 32  # rows whose multiplications take as long as packing the second factor


@cache
def is_faster() -> bool:
    """MKL is slower than this on AMD's processors with AVX-512. Only AMD's have SSE4a."""
    if not torch.backends.mkl.is_available() or vector_lanes() < 16:
        return False
    from llvmlite import binding

    return bool(binding.get_host_cpu_features().get("sse4a"))


def pays(rows: int, depth: int, columns: int) -> bool:
    is_full = min(rows, depth, -(-columns // VECTORS)) >= _LEAST_SIDE
    return is_full and rows * depth * columns >= _LEAST_WORK and is_faster()


def product(first: Tensor, second: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    """first @ diag(scales) @ second + bias."""
    from eachgrad.kernels.cpu.matmul_kernel import multiply

    (rows, depth), columns = first.shape, second.shape[1]
    first = first if 1 in first.stride() else first.contiguous()
    is_read = second.stride(1) == 1 or (second.stride(0) == 1 and scales is None)
    second = second if is_read else second.contiguous()
    bias = first.new_zeros(columns) if bias is None else bias.contiguous()
    result, parts = pages.advised(first.new_empty(rows, columns)), torch.get_num_threads()
    across = _column_parts(rows, columns, parts, vector_lanes())
    column_stride = second.stride(1) if columns > 1 else 1
    strides = first.stride(0), first.stride(1), second.stride(0), column_stride
    sizes = Product(rows, depth, columns, *strides, across, int(scales is not None))
    scales = bias if scales is None else scales.contiguous()
    multiply(parts, first, second, bias, scales, result, scratch(parts * SCRATCH), sizes)
    return result


@lru_cache(maxsize=1024)
def _column_parts(rows: int, columns: int, parts: int, lanes: int) -> int:
    """Parts that share columns each pack them, and those that share rows each read them."""
    panels = -(-columns // (VECTORS * lanes))

    def cost(across: int) -> float:
        return -(-panels // across) * (rows * across / parts + _PACKING)

    return min((across for across in range(1, parts + 1) if parts % across == 0), key=cost)

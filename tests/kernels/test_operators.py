"""What a compiler is told of each kernel's result is what the kernel gives."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import eachgrad.nn  # noqa: F401 (it defines the GroupNorm operator)
from eachgrad.kernels import matmul, pooling  # noqa: F401 (so do these, their own)
from eachgrad.kernels.operators import packed
from tests.kernels.oracle import channels_last, problem


def calls(dtype):
    x, g, geometry = problem(3, 16, 32, (6, 7), padding=(1, 0))
    x, g, settings = channels_last(x).to(dtype), g.to(dtype), packed(geometry)
    weights = torch.rand(3, dtype=torch.promote_types(dtype, torch.float32))
    left, right = torch.randn(3, 2, 5, 4, dtype=dtype), torch.randn(3, 2, 5, 6, dtype=dtype)
    yield "convolution_grads", x, g, settings
    yield "convolution_written_out", x, g, settings
    yield "convolution_norms", x, g, settings, None
    yield "convolution_sum", x, g, settings, weights
    yield "outer_norms", left, right, None
    yield "outer_sum", left, right, weights
    yield "exact_product", "bmm", left[0].mT, right[0]
    yield "product", left[0, 0].T, right[0, 0], right[0, 0, 0]
    for is_last in (False, True) if dtype == torch.float32 else ():
        weight, rows = torch.randn(geometry.weight_shape), torch.randn(3, 16)
        yield "winograd_input_grads", g, weight, settings, is_last
        yield "winograd_outputs", x, weight, settings, is_last
        yield "tuned_group_norm", x if is_last else x.contiguous(), rows, rows, 4, 1e-5, "relu"
        yield "pooling_grads", g[:, :16, :3, :3], x[..., :6]


def outlines(results):
    return [(x.shape, x.stride(), x.dtype, x.storage_offset()) for x in tree_leaves(results)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_each_operator_gives_what_it_promises(dtype):
    for name, *arguments in calls(dtype):
        operator = getattr(torch.ops.eachgrad, name)
        with FakeTensorMode() as mode:
            promised = operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        assert outlines(operator(*arguments)) == outlines(promised), name

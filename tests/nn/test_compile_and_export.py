import pytest
import torch
from torch.export import Dim

import eachgrad as eg
from tests.nn import definitions
from tests.nn.definitions import assert_near
from tests.nn.models import Generator, generator_inputs


def values_and_grads(function, model, inputs):
    output = function(*inputs)
    return output, *torch.autograd.grad(output.float().square().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("backend", "autocast", "tolerance"), [("aot_eager", False, 1e-4), ("eager", True, 2e-2)]
)
def test_the_layers_compile_to_one_graph(backend, autocast, tolerance):
    model, inputs = Generator(), generator_inputs(2)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        results = [values_and_grads(function, model, inputs) for function in (compiled, model)]
    for own, true in zip(*results, strict=True):
        assert_near(own, true, tolerance)


def test_compiled_group_norm_survives_a_large_mean():
    layer = eg.nn.GroupNorm(2, 4, activation="silu")
    x = torch.randn(2, 4, 9, 9).add_(1000).contiguous(memory_format=torch.channels_last)
    output = torch.compile(layer, backend="eager", fullgraph=True)(x)
    assert_near(output, definitions.group_norm(x, 2, activation="silu"), 5e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_export_gives_plain_operations_with_dynamic_sizes(dtype, tolerance):
    model = Generator().to(dtype)
    batch, height, width = Dim("batch"), Dim("height", min=2), Dim("width", min=2)
    shapes = {0: batch, 2: height, 3: width}, {0: batch}, {0: batch, 2: 2 * height, 3: 2 * width}
    program = torch.export.export(model, generator_inputs(2, dtype=dtype), dynamic_shapes=shapes)
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert torch.ops.aten.group_norm.default in targets
    assert {getattr(target, "namespace", "aten") for target in targets} == {"aten"}
    inputs = generator_inputs(3, 7, 5, dtype)
    assert_near(program.module()(*inputs), model(*inputs), tolerance)

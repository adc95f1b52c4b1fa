"""Whole models in real runtimes. Tracing is slow, so each is as small as it can be."""

import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from diffusers import UNet2DModel
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad import export
from tests.export.runtimes import RUNTIMES, error, onnx_runtime, operators, reference
from tests.export.tensorrt_limits import violations

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}
SIZES = [(1, 16, 16), (2, 32, 48), (5, 24, 8)]  # batch, height, width
both_precisions = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def with_random_norms(model):
    """Scales of one and biases of zero would hide a lost affine map."""
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            nn.init.normal_(module.weight, 1, 0.3)
            nn.init.normal_(module.bias, 0, 0.3)
    return model.eval()


def count_norms(model):
    return sum(isinstance(module, nn.GroupNorm) for module in model.modules())


def assert_ships(model, draw, dtype, folder):
    """Export from a batch of one; run the file for each runtime at three sizes."""
    report = export.to_onnx(model, draw(*SIZES[0]), folder / "model.onnx", dtype=dtype)
    assert operators(report.path)["GroupNormalization"] == count_norms(model)
    assert report.notes == ()
    paths = {
        target: export.convert(report.path, folder / f"{target}.onnx", target=target).path
        for target in ("onnxruntime", "tensorrt")
    }
    assert violations(paths["tensorrt"]) == []
    runs = [runtime(report.path) for runtime in RUNTIMES.values()]
    runs.append(onnx_runtime(paths["onnxruntime"]))
    for size in SIZES:
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in draw(*size)]
        expected = model(*(x.float() if x.is_floating_point() else x for x in inputs))
        for run in runs:
            (result,) = run(*inputs)
            assert result.dtype == inputs[0].numpy().dtype
            assert error(result, getattr(expected, "sample", expected).detach()) < TOLERANCES[dtype]
    return report


def images(batch, height, width):
    return (torch.randn(batch, 1, height, width),)


@both_precisions
def test_the_demos_unet(dtype, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    assert_ships(with_random_norms(import_module("private_unet").UNet()), images, dtype, tmp_path)


def diffusers_unet():
    unet = UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return with_random_norms(unet)


def noisy_images(batch, height, width):
    return torch.randn(batch, 3, height, width), torch.randint(1000, (batch,))


@both_precisions
def test_a_diffusers_unet(dtype, tmp_path):
    report = assert_ships(diffusers_unet(), noisy_images, dtype, tmp_path)
    assert [(port.name, port.shape) for port in report.inputs] == [
        ("sample", ("batch", 3, "height", "width")),
        ("timestep", ("batch",)),
    ]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_every_layer_from_pytorchs_own_exporters_is_fused(dynamo, dynamic, tmp_path):
    model, source = diffusers_unet(), tmp_path / "source.onnx"
    options = {"dynamo": dynamo, "verbose": False, "input_names": ["x", "t"]}
    if dynamic and dynamo:
        auto = torch.export.Dim.AUTO
        options["dynamic_shapes"] = (dict.fromkeys([0, 2, 3], auto), {0: auto})
    elif dynamic:
        options["dynamic_axes"] = {"x": [0, 2, 3], "t": [0]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, noisy_images(2, 8, 8), source, **options)
    assert operators(source)["InstanceNormalization"] == count_norms(model)

    report = export.convert(source, tmp_path / "fused.onnx")
    counts = operators(report.path)
    assert (counts["GroupNormalization"], counts["InstanceNormalization"]) == (
        count_norms(model),
        0,
    )
    inputs = noisy_images(3, 12, 16) if dynamic else noisy_images(2, 8, 8)
    assert error(onnx_runtime(report.path)(*inputs)[0], model(*inputs).sample.detach()) < 1e-4


class StyleBlock(nn.Module):
    """A StyleGAN2 synthesis block, whose styles are not bounded by an affine map's bias."""

    def __init__(self):
        super().__init__()
        self.grow = eg.nn.ModulatedConv2d(8, 8, 3, up=2)
        self.refine = eg.nn.ModulatedConv2d(8, 6, 3, style_dim=8, noise=True)
        self.to_rgb = eg.nn.ModulatedConv2d(6, 3, 1, style_dim=8, demodulate=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, styles, noise):
        x = F.leaky_relu(self.grow(x, styles), 0.2)
        return self.to_rgb(F.leaky_relu(self.refine(x, styles, noise), 0.2), styles.tanh())


def features(batch, height, width):
    noise = torch.randn(batch, 1, 2 * height, 2 * width)
    return torch.randn(batch, 8, height, width), torch.randn(batch, 8), noise


@both_precisions
def test_a_style_block(dtype, tmp_path):
    model = StyleBlock()
    path = assert_ships(model, features, dtype, tmp_path).path
    x, styles, noise = (tensor.to(dtype) for tensor in features(3, 3, 4))
    styles *= torch.tensor([[0], [1], [3000]], dtype=dtype)
    expected = model(x.float(), styles.float(), noise.float()).detach()
    for runtime in (reference, *RUNTIMES.values()):
        (result,) = runtime(path)(x, styles, noise)
        assert max(map(error, result, expected)) < TOLERANCES[dtype]

    graph = onnx.load(path).graph
    weights = {t.name: onnx.numpy_helper.to_array(t).dtype for t in graph.initializer}
    kernels = {weights[node.input[1]] for node in graph.node if node.op_type.startswith("Conv")}
    assert kernels == {np.dtype(x.numpy().dtype)}

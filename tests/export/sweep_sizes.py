"""More kinds of code that depend on a size. Each takes several traces."""

import monai
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import GPT2Config, GPT2Model

from eachgrad.export import to_onnx
from tests.export.runtimes import RUNTIMES, error, onnx_runtime
from tests.export.test_sizes import assert_free, assert_limited
from tests.export.test_to_onnx import Apply


def halves_until_small(_, x):
    while x.shape[2] > 4:
        x = x[:, :, ::2]
    return x.sum()


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda _, x: -x if x.shape[2] > 32 and x.shape[3] > 8 else x + 1, lambda n, h, w: h <= 32),
        (
            lambda _, x: F.pad(x, (0, 0, 0, -x.shape[2] % 8)) if x.shape[2] % 8 else x * 2,
            lambda n, h, w: h % 8 == 0,
        ),
        (lambda _, x: x * (2 if x.shape[2] == x.shape[3] else 3), lambda n, h, w: h == w),
        (lambda _, x: x * torch.tensor(2.0 if x.shape[0] == 1 else 3.0), lambda n, h, w: n != 1),
        (lambda _, x: x * int((x.shape[2] - 10) // 4), lambda n, h, w: 6 <= h < 10),
        (lambda _, x: x * (2 if x.shape[2] / 3 > 2.5 else 3), lambda n, h, w: h == 8),
        (lambda _, x: sum(part.sum(2) for part in x.split(5, 2)), lambda n, h, w: 5 < h <= 10),
        (halves_until_small, lambda n, h, w: 4 < h <= 8),
    ],
    ids=["limit", "pad", "square", "constant", "number", "float", "pieces", "loop"],
)
def test_a_file_refuses_the_sizes_that_its_trace_does_not_cover(
    function, condition, tmp_path, request
):
    # OpenVINO cannot split a dynamic size.
    runtimes = [onnx_runtime] if "pieces" in request.node.name else RUNTIMES.values()
    assert_limited(function, condition, tmp_path, runtimes)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: (x.contiguous() if x.shape[0] >= 64 else x) * 2,
        lambda _, x: x * min(x.shape[2], 12),
        lambda _, x: F.max_pool2d(F.conv2d(x, torch.ones(1, 2, 2, 2)), 3, 2, ceil_mode=True),
    ],
    ids=["layout", "formula", "torch's own branches"],
)
def test_a_branch_that_changes_nothing_limits_nothing(function, tmp_path):
    assert_free(function, tmp_path)


def test_a_recurrent_layers_length_is_right_or_fixed(tmp_path):
    model = Apply(lambda self, x: self.layer(x)[0], layer=nn.GRU(3, 4, batch_first=True))
    report = to_onnx(model, torch.randn(2, 5, 3), tmp_path / "model.onnx")
    assert report.notes == ()
    length = report.inputs[0].shape[1]
    assert length == ("length" if hasattr(torch.export, "_patches") else 5)
    x = torch.randn(3, 7 if length == "length" else 5, 3)
    assert error(onnx_runtime(report.path)(x)[0], model(x).detach()) < 1e-5


@pytest.mark.filterwarnings("ignore:The model's code depends on a size")
def test_a_unet_that_pads_odd_sizes_takes_the_even_ones(tmp_path):
    model = monai.networks.nets.BasicUNet(2, features=(4,) * 6, norm=("group", {"num_groups": 2}))
    path = to_onnx(model, torch.randn(1, 1, 32, 32), tmp_path / "model.onnx").path
    for runtime in RUNTIMES.values():
        run, x = runtime(path), torch.randn(2, 1, 48, 64)
        assert error(run(x)[0], model.eval()(x).detach()) < 1e-4
        with pytest.raises(Exception, match=r"GatherElements|Concat"):
            run(x[:, :, :40])


def test_a_language_models_shortcuts_for_one_token_or_sample_limit_nothing(tmp_path):
    model = GPT2Model(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, use_cache=False))
    report = to_onnx(model, torch.randint(9, (2, 5)), tmp_path / "model.onnx")
    assert report.notes == ()
    for shape in [(1, 1), (1, 7), (3, 1)]:
        tokens = torch.randint(9, shape)
        assert error(onnx_runtime(report.path)(tokens)[0], model.eval()(tokens)[0].detach()) < 1e-4

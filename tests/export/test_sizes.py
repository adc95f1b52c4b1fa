"""Code that depends on a size: at every size, a file gives PyTorch's result or an error."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from eachgrad import EachgradError
from eachgrad.export import convert, to_onnx
from tests.export.runtimes import RUNTIMES, error, onnx_runtime
from tests.export.test_to_onnx import Apply

SIZES = [
    (2, 8, 8),
    (1, 8, 8),
    (70, 8, 8),
    (2, 16, 16),
    (2, 9, 8),
    (2, 8, 20),
    (2, 40, 8),
    (3, 5, 7),
]


def checks_its_input(_, x):
    if x.shape[2] % 2:
        raise ValueError("The height must be even.")
    return x * 2


def halves_until_small(_, x):
    while x.shape[2] > 4:
        x = x[:, :, ::2]
    return x.sum()


def accepted(function, path, runtime):
    """The sizes at which the file runs. It must be right at each."""
    run, sizes = runtime(path), []
    for batch, *size in SIZES:
        x = torch.randn(batch, 2, *size)
        try:
            results = run(x)
        except Exception:
            continue
        assert error(results[0], function(None, x)) < 1e-5
        sizes.append((batch, *size))
    return sizes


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
    with pytest.warns(UserWarning, match=r"test_sizes.py, line.*it needs .*x.shape\[") as caught:
        report = to_onnx(Apply(function), torch.randn(2, 2, 8, 8), tmp_path / "model.onnx")
    assert report.notes == tuple(str(warning.message) for warning in caught)
    # OpenVINO cannot split a dynamic size.
    for runtime in [onnx_runtime] if "pieces" in request.node.name else RUNTIMES.values():
        assert accepted(function, report.path, runtime) == [s for s in SIZES if condition(*s)]


def test_the_check_names_itself_and_outlasts_conversion_without_a_comparison(tmp_path):
    model = Apply(
        lambda self, x: self.norm(x) if x.shape[2] % 8 == 0 else x, norm=nn.GroupNorm(1, 2)
    )
    with pytest.warns(UserWarning, match="it needs"):
        path = to_onnx(model, torch.randn(2, 2, 8), tmp_path / "model.onnx", verify=False).path
    run = onnx_runtime(convert(path, path, target="onnxruntime", opset=17).path)
    x = torch.randn(3, 2, 24)
    assert error(run(x)[0], model(x).detach()) < 1e-5
    with pytest.raises(Exception, match=r"needs \(x.shape\[2\] % 8\) == 0"):
        run(x[..., :12])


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
    report = to_onnx(Apply(function), torch.randn(2, 2, 8, 8), tmp_path / "model.onnx")
    assert report.notes == ()
    assert accepted(function, report.path, onnx_runtime) == SIZES


def test_a_size_of_one_that_the_model_treats_apart_is_not_dynamic(tmp_path):
    model = Apply(lambda _, x: x * (2 if x.shape[0] == 1 else 3))
    with pytest.raises(EachgradError, match="treats a size of one apart"):
        to_onnx(model, torch.randn(1, 3), tmp_path / "model.onnx", verify=False)


def test_a_models_check_of_its_input_is_no_news(tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        report = to_onnx(Apply(checks_its_input), torch.randn(2, 2, 8, 8), tmp_path / "model.onnx")
    assert report.notes == ()


def test_a_recurrent_layers_length_is_right_or_fixed(tmp_path):
    model = Apply(lambda self, x: self.layer(x)[0], layer=nn.GRU(3, 4, batch_first=True))
    report = to_onnx(model, torch.randn(2, 5, 3), tmp_path / "model.onnx")
    assert report.notes == ()
    length = report.inputs[0].shape[1]
    assert length == ("length" if hasattr(torch.export, "_patches") else 5)
    x = torch.randn(3, 7 if length == "length" else 5, 3)
    assert error(onnx_runtime(report.path)(x)[0], model(x).detach()) < 1e-5

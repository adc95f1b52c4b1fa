"""Code that depends on a size: at every size, a file gives PyTorch's result or an error."""

import math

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


def assert_limited(function, condition, folder, runtimes):
    with pytest.warns(UserWarning, match=r"_sizes.py, line.*it needs .*x.shape\[") as caught:
        report = to_onnx(Apply(function), torch.randn(2, 2, 8, 8), folder / "model.onnx")
    assert report.notes == tuple(str(warning.message) for warning in caught)
    for runtime in runtimes:
        assert accepted(function, report.path, runtime) == [s for s in SIZES if condition(*s)]


def assert_free(function, folder):
    report = to_onnx(Apply(function), torch.randn(2, 2, 8, 8), folder / "model.onnx")
    assert report.notes == ()
    assert accepted(function, report.path, onnx_runtime) == SIZES


def test_a_file_refuses_the_sizes_that_its_trace_does_not_cover(tmp_path):
    def run(_, x):
        y = x * (2 if x.shape[2] <= 32 else 3)
        return F.pad(y, (0, 1)) if x.shape[3] % 8 else y

    assert_limited(run, lambda n, h, w: h <= 32 and w % 8 == 0, tmp_path, RUNTIMES.values())


def test_a_branch_that_changes_nothing_limits_nothing(tmp_path):
    def run(_, x):
        if x.shape[2] > 1000:
            raise ValueError("The image is too high.")
        x = x.contiguous() if x.shape[0] >= 10**6 else x
        return x * (x[:1].expand(x.shape[0], -1, -1, -1) if x.shape[0] != 1 else x)

    assert_free(run, tmp_path)


def test_a_size_that_became_a_number_is_fixed(tmp_path):
    model = Apply(lambda _, x: x / math.sqrt(x.shape[2]))
    report = to_onnx(model, torch.randn(2, 2, 8, 8), tmp_path / "model.onnx")
    assert accepted(model.function, report.path, onnx_runtime) == [s for s in SIZES if s[1] == 8]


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


def test_a_size_of_one_that_the_model_treats_apart_is_not_dynamic(tmp_path):
    model = Apply(lambda _, x: x * (2 if x.shape[0] == 1 else 3))
    with pytest.raises(EachgradError, match="treats a size of one apart"):
        to_onnx(model, torch.randn(1, 3), tmp_path / "model.onnx", verify=False)

"""TensorRT: the checks before a build, the build against a mock, and both on a real GPU.

The mock shows only that eachgrad calls what it means to, and passes errors on.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, call

import numpy as np
import onnx
import pytest
import torch

from eachgrad import EachgradError, InvalidArgument, export
from eachgrad.cli import main
from eachgrad.export import engines, runner
from tests.export.graphs import Norm, build, save, standard_form
from tests.export.runtimes import error
from tests.export.tensorrt_limits import violations

NORM = Norm()
SHAPES = {"x": [(1, 6, 2, 2), (2, 6, 5, 4), (4, 6, 16, 16)]}


def has_tensorrt():
    try:
        engines.require_tensorrt()
    except EachgradError:
        return False
    return torch.cuda.is_available()


needs_gpu = pytest.mark.skipif(not has_tensorrt(), reason="needs TensorRT and an NVIDIA GPU")


@pytest.fixture
def source(tmp_path):
    return save(standard_form(NORM), tmp_path / "model.onnx")


@pytest.fixture
def trt(monkeypatch):
    module = MagicMock(__version__="10.9.0.34", Dims=tuple)
    module.ILogger = type("ILogger", (), {"Severity": SimpleNamespace(WARNING=2)})
    module.NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
    module.Builder().create_builder_config().add_optimization_profile.return_value = 0
    module.Builder().build_serialized_network.return_value = b"engine"
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setattr(engines.BuildLog, "_logger", None)
    return module


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"x: float32 \[N, 6, D, H\] is dynamic"),
        ([(1, 6, 2, 2)], "must be a dict"),
        ({"image": (1, 6, 2, 2)}, "no input 'image'"),
        ({"x": SHAPES["x"][:2]}, "Give one shape, or three"),
        ({"x": (1, 6, -1, 2)}, "Give one shape, or three"),
        ({"x": (1, 6, 2)}, "does not fit"),
        ({"x": (1, 3, 2, 2)}, "does not fit"),
        ({"x": SHAPES["x"][::-1]}, "Axis 0 of x has minimum 4"),
    ],
)
def test_bad_shapes_are_refused(shapes, message, source):
    with pytest.raises(InvalidArgument, match=message):
        export.to_tensorrt(source, source.with_suffix(".engine"), shapes=shapes)


def test_sizes_with_one_name_need_one_range(tmp_path):
    model = build("(float[N] a, float[N] b) => (float[N] y)", "y = Add(a, b)")
    source = save(model, tmp_path / "model.onnx")
    with pytest.raises(InvalidArgument, match=r"'N' is \(2, 2, 2\) in a but \(3, 3, 3\) in b"):
        export.to_tensorrt(source, tmp_path / "engine", shapes={"a": (2,), "b": (3,)})


def test_a_layer_that_tensorrt_would_get_wrong_is_refused(tmp_path):
    source = save(standard_form(Norm(groups=1)), tmp_path / "model.onnx")
    assert violations(source) == ["GroupNormalization: one group"]
    with pytest.raises(InvalidArgument, match=r"one group.*--target tensorrt"):
        export.to_tensorrt(source, tmp_path / "engine", shapes=SHAPES)


@pytest.mark.parametrize(
    ("opset", "body", "words"),
    [
        (21, 'y = Resize<mode="linear">(x, "", scales)', None),
        (21, 'y = Resize<mode="cubic">(x, "", scales)', "mode=cubic"),
        (21, 'y = Resize<mode="linear", antialias=1>(x, "", scales)', "antialias=1"),
        (21, "y = MaxPool<kernel_shape=[2, 2], dilations=[2, 2]>(x)", "dilations"),
        (onnx.defs.onnx_opset_version(), "y = Relu(x)", "opsets up to 24"),
    ],
)
def test_what_tensorrt_lacks_is_noted(opset, body, words, tmp_path):
    signature = "(float[1, 2, 8, 8] x) => (float[?, ?, ?, ?] y)"
    source = save(build(signature, body, opset, scales=np.float32([1, 1, 2, 2])), tmp_path / "m")
    report = export.convert(source, tmp_path / "out.onnx", target="tensorrt")
    assert [words in note for note in report.notes] == [True] * len(violations(report.path))
    assert len(report.notes) == (words is not None)
    assert export.convert(source, tmp_path / "out.onnx").notes == ()


def test_an_export_warns_of_what_tensorrt_lacks(tmp_path):
    model, x = torch.nn.Upsample(scale_factor=2, mode="bicubic"), torch.randn(1, 1, 4, 4)
    with pytest.warns(UserWarning, match="Resize with mode=cubic"):
        export.to_onnx(model, x, tmp_path / "model.onnx", target="tensorrt", dynamic=False)


def test_the_install_hint_follows_torchs_cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(EachgradError, match=r"pip install tensorrt-cu12\.$"):
        engines.require_tensorrt()


def test_the_runner_has_its_own_stream_and_an_address_for_empty_tensors(trt, source, monkeypatch):
    calls = MagicMock()
    monkeypatch.setattr(runner, "_gpu", lambda device: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "Stream", lambda: calls.own)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: calls.current)
    engine = trt.Runtime().deserialize_cuda_engine()
    engine.num_io_tensors, engine.get_tensor_name = 2, "xy".__getitem__
    engine.get_tensor_location.return_value = trt.TensorLocation.DEVICE
    engine.get_tensor_dtype.return_value = SimpleNamespace(name="FLOAT")
    engine.get_tensor_mode = {"x": trt.TensorIOMode.INPUT}.get
    context = engine.create_execution_context()
    context.get_tensor_shape.return_value, context.execute_async_v3 = (0, 3), calls.execute

    assert export.TensorRTRunner(source)(torch.empty(0, 3)).shape == (0, 3)
    addresses = dict(made.args for made in context.set_tensor_address.call_args_list)
    assert [name for name, address in addresses.items() if address] == ["x", "y"]
    assert calls.method_calls == [
        call.own.wait_stream(calls.current),
        call.execute(calls.own.cuda_stream),
        call.current.wait_stream(calls.own),
    ]


def test_the_source_is_never_overwritten(source):
    with pytest.raises(InvalidArgument, match="would overwrite"):
        export.to_tensorrt(source, source, shapes=SHAPES)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "not installed"),
        (SimpleNamespace(), "not installed"),
        (SimpleNamespace(__version__="10.8.0.43"), "too old"),
    ],
    ids=["absent", "stubs alone", "old"],
)
def test_a_missing_tensorrt_is_explained(module, message, source, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    with pytest.raises(EachgradError, match=f"{message}.*pip install tensorrt"):
        export.to_tensorrt(source, source.with_suffix(".engine"), shapes=SHAPES)
    with pytest.raises(EachgradError, match=message):
        export.TensorRTRunner(source)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("has_flag", [True, False])
def test_the_command_asks_for_strong_types_and_the_shapes(has_flag, trt, source):
    if not has_flag:
        del trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
    engine, shape = source.with_suffix(".engine"), "x=1x6x2x2,2x6x5x4,4x6x16x16"
    arguments = [str(source), str(engine), "--shape", shape, "--workspace", "2"]
    assert main(["tensorrt", "build", *arguments]) == 0
    assert engine.read_bytes() == b"engine"
    builder = trt.Builder()
    builder.create_network.assert_called_once_with(2 if has_flag else 0)
    builder.create_optimization_profile().set_shape.assert_called_once_with("x", *SHAPES["x"])
    config = builder.create_builder_config()
    config.clear_flag.assert_called_once_with(trt.BuilderFlag.TF32)
    config.set_memory_pool_limit.assert_called_once_with(trt.MemoryPoolType.WORKSPACE, 2**21)


@pytest.mark.parametrize("shape", ["1x6", "x=1x6,2x6", "x=1,6,2,2", "x=1xsix"])
def test_the_command_explains_its_shapes(shape, capsys):
    with pytest.raises(SystemExit):
        main(["tensorrt", "build", "model.onnx", "engine", "--shape", shape])
    assert "write NAME=MIN,OPT,MAX" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["0", "-1", "2GiB"])
def test_the_command_explains_its_workspace(size, capsys):
    with pytest.raises(SystemExit):
        main(["tensorrt", "build", "model.onnx", "engine", "--workspace", size])
    assert "a whole number of MiB" in capsys.readouterr().err


def test_every_parser_error_is_reported(trt, source):
    errors = [MagicMock(**{"desc.return_value": text}) for text in ("first fault", "second fault")]
    parser = trt.OnnxParser()
    parser.parse_from_file.return_value, parser.num_errors = False, 2
    parser.get_error.side_effect = errors.__getitem__
    with pytest.raises(EachgradError, match=r"(?s)cannot parse.*first fault.*second fault"):
        export.to_tensorrt(source, source.with_suffix(".engine"), shapes=SHAPES)


def test_a_failed_build_gives_the_log_and_keeps_the_old_engine(trt, source):
    def fail(network, config):
        logger = trt.Builder.call_args.args[0]
        logger.log(3, "progress")
        logger.log(1, "out of memory")

    trt.Builder().build_serialized_network.side_effect = fail
    engine = source.with_suffix(".engine")
    engine.write_text("kept")
    with pytest.raises(EachgradError, match=r"them\.\n  TensorRT logged: out of memory$"):
        export.to_tensorrt(source, engine, shapes=SHAPES)
    assert engine.read_text() == "kept"


@needs_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("groups", "spatial"), [(2, (5, 4)), (1, (5, 4)), (2, ()), (3, (2, 3, 4))])
def test_an_engine_computes_group_norm(groups, spatial, dtype, tmp_path):
    norm = Norm(groups, 12, spatial, dtype=dtype)
    source = save(standard_form(norm), tmp_path / "model.onnx")
    export.convert(source, source, target="tensorrt")
    small, large = norm.inputs()
    shapes = {"x": (small.shape, small.shape, large.shape)}
    run = export.TensorRTRunner(export.to_tensorrt(source, tmp_path / "engine", shapes=shapes))
    for x in (small, large):
        result = run(torch.from_numpy(x).cuda()).cpu()
        assert error(result, norm.expected(x)) < (4e-3 if dtype == np.float16 else 1e-4)


@needs_gpu
def test_an_exported_model_runs_and_bad_inputs_are_refused(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU())
    source = export.to_onnx(model, torch.randn(1, 3, 8, 8), tmp_path / "m.onnx", target="tensorrt")
    shapes = {"input": [(1, 3, 4, 4), (2, 3, 8, 8), (4, 3, 16, 16)]}
    run = export.TensorRTRunner(export.to_tensorrt(source.path, tmp_path / "engine", shapes=shapes))
    x = torch.randn(3, 3, 12, 9)
    assert error(run(input=x.cuda().mT).cpu(), model(x.mT).detach()) < 1e-4
    with torch.cuda.stream(torch.cuda.Stream()):
        assert error(run(x.cuda()).cpu(), model(x).detach()) < 1e-4
    for bad in (x, x.cuda().half(), torch.zeros(5, 3, 8, 8, device="cuda")):
        with pytest.raises(InvalidArgument, match=r"^input "):
            run(bad)


@needs_gpu
def test_a_real_parser_error_and_a_real_damaged_engine_are_reported(tmp_path):
    source = save(build("(float[2, 2] x) => (float y)", "y = Det(x)"), tmp_path / "model.onnx")
    with pytest.raises(EachgradError, match=r"(?s)cannot parse.*Det"):
        export.to_tensorrt(source, tmp_path / "engine", shapes={})
    with pytest.raises(EachgradError, match="cannot load"):
        export.TensorRTRunner(source)

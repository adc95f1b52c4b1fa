"""Exported files against torch.onnx.export's default one: time, and error at a large mean.

Every file has dynamic batch and image sizes, and runs on the CPU with all its cores.
"""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing import interleaved
from benchmarks.workloads import UNet
from eachgrad import export

# Both runtimes report to their makers as soon as they are imported, unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None

Runner = Callable[[np.ndarray], np.ndarray]

CASES = {
    "UNet": (UNet, [(1, 1, 64, 64), (4, 1, 128, 128)]),
    "GroupNorm(32, 320)": (partial(nn.GroupNorm, 32, 320), [(2, 320, 64, 64), (8, 320, 8, 8)]),
}
TARGETS = {"ONNX Runtime": ("onnxruntime", "onnx"), "OpenVINO": ("openvino",)}


def onnx_runtime(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would otherwise spin while its rival is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def open_vino(path: Path) -> Runner:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(str(path), "CPU", settings)
    return lambda x: compiled(x)[0]


def make_model(make: Callable[[], nn.Module]) -> nn.Module:
    """With scales and biases as after training: an exporter can drop ones and zeros."""
    torch.manual_seed(0)
    model = make().eval()
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            nn.init.normal_(module.weight, 1, 0.3)
            nn.init.normal_(module.bias, 0, 0.3)
    return model


def write_files(model: nn.Module, example: Tensor, folder: Path) -> None:
    dynamic = (dict.fromkeys([0, 2, 3], torch.export.Dim.AUTO),)
    default = folder / "default.onnx"
    torch.onnx.export(model, (example,), default, dynamic_shapes=dynamic, verbose=False)
    export.to_onnx(model, example, folder / "onnxruntime.onnx", target="onnxruntime")
    for target in ("onnx", "openvino"):
        export.convert(folder / "onnxruntime.onnx", folder / f"{target}.onnx", target=target)


def measure(name: str, model: nn.Module, shapes: list[tuple[int, ...]], folder: Path) -> None:
    for runtime, load in {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}.items():
        runners = {file: load(folder / f"{file}.onnx") for file in ("default", *TARGETS[runtime])}
        for shape in shapes:
            x = torch.randn(shape).numpy()
            rounds = 15 if name == "UNet" and shape[0] > 1 else 61
            ratios = interleaved({file: partial(run, x) for file, run in runners.items()}, rounds)
            cells = [f"default {ratios.pop('default').seconds * 1e3:.2f} ms"]
            cells += [f"{file} {ratio}" for file, ratio in ratios.items()]
            print(f"{name}, {list(shape)}, {runtime}: {'; '.join(cells)}", flush=True)
        if isinstance(model, nn.GroupNorm):
            x = torch.randn(shapes[0]) + 1e3
            exact = copy.deepcopy(model).double()(x.double()).detach().numpy()
            errors = {file: np.abs(run(x.numpy()) - exact).max() for file, run in runners.items()}
            cells = [f"{file} {error:.1e}" for file, error in errors.items()]
            print(f"{name}, largest error at mean 1e3, {runtime}: {'; '.join(cells)}")


def main() -> None:
    print("Export: time over that of torch.onnx.export's default file, median (quartiles)")
    print(f"ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}")
    for name, (make, shapes) in CASES.items():
        model = make_model(make)
        print(f"{name}: {sum(p.numel() for p in model.parameters()):,} parameters")
        with tempfile.TemporaryDirectory() as folder:
            write_files(model, torch.randn(2, *shapes[0][1:]), Path(folder))
            measure(name, model, shapes, Path(folder))


if __name__ == "__main__":
    main()

"""Building TensorRT engines. Written against NVIDIA's documentation; not yet run on a GPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from eachgrad import arguments
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.export.conversion import inspect
from eachgrad.export.forms import MICROSOFT, MICROSOFT_SKIP, STANDARD
from eachgrad.export.profiles import ShapeRanges, shape_ranges
from eachgrad.export.report import Report
from eachgrad.export.storage import StrPath, data_files_of, refuse_to_overwrite
from eachgrad.files import replacing

if TYPE_CHECKING:
    import tensorrt as trt

_OLDEST = (10, 9)  # the first whose parser has opset 21's GroupNormalization


def to_tensorrt(
    onnx_path: StrPath,
    engine_path: StrPath,
    *,
    shapes: ShapeRanges | None,
    workspace_bytes: int | None = None,
    tf32: bool = False,
) -> Path:
    """Build a strongly typed engine for this machine's GPU, and return its path.

    Precision is the ONNX file's own: export with ``dtype=torch.float16`` for a float16 engine.

    Args:
        onnx_path: A file written for ``target="tensorrt"``.
        engine_path: The file to write.
        shapes: For each dynamic input, its (minimum, optimal, maximum) shapes, or one shape for
            all three. None or ``{}`` if every input is static.
        workspace_bytes: The most scratch memory that a layer may use; by default all of the GPU's.
        tf32: Whether float32 products may be rounded to TensorFloat-32, as TensorRT would.
    """
    source, destination = Path(onnx_path), Path(engine_path)
    report = inspect(source)
    _check_layers(report)
    ranges = shape_ranges(report.inputs, shapes)
    workspace_bytes = arguments.optional_count("workspace_bytes", workspace_bytes)
    refuse_to_overwrite(destination, source, [source, *data_files_of(source)])
    require_tensorrt()
    import tensorrt as trt

    with replacing(destination) as draft:
        log = BuildLog()
        try:
            builder = trt.Builder(log.logger)
        except (TypeError, RuntimeError) as error:  # The bindings' answer to a null builder.
            raise log.error("TensorRT cannot start. Check the GPU and its driver.") from error
        # From TensorRT 11 every network is strongly typed, and the flag is not needed.
        flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = trt.OnnxParser(network, log.logger)  # It owns the weights until the build ends.
        if not parser.parse_from_file(str(source)):  # by path, so that it finds external data
            errors = [_describe(parser.get_error(index)) for index in range(parser.num_errors)]
            advice = "Export it with target='tensorrt', or replace the operators below."
            raise log.error("\n".join([f"TensorRT cannot parse {source}. {advice}", *errors]))

        config = builder.create_builder_config()
        if workspace_bytes is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
        if not tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if ranges:
            profile = builder.create_optimization_profile()
            for name, three in ranges.items():
                low, best, high = (trt.Dims(list(shape)) for shape in three)
                profile.set_shape(name, low, best, high)
            if config.add_optimization_profile(profile) < 0:
                raise log.error("TensorRT rejects the shapes. Narrow their range.")
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise log.error(
                f"TensorRT cannot build {source}. Check that the model runs at the minimum and "
                "maximum shapes, and that the GPU has the memory for them."
            )
        draft.write_bytes(engine)
    return destination


def _check_layers(report: Report) -> None:
    for layer in report.layers:
        if layer.form in (MICROSOFT, MICROSOFT_SKIP):
            problem = "is Microsoft's operator, which TensorRT's parser lacks"
        elif layer.form.startswith(STANDARD) and layer.groups == 1:
            problem = "has one group, which TensorRT would silently compute as an instance norm"
        else:
            continue
        raise InvalidArgument(
            f"GroupNorm {layer.name!r} in {report.path} {problem}. Rewrite the file first: "
            f"eachgrad onnx convert {report.path} NEW.onnx --target tensorrt"
        )


def require_tensorrt() -> None:
    # The plain package is the build for the newest CUDA, which need not be torch's.
    package = f"tensorrt-cu{torch.version.cuda.split('.')[0]}" if torch.version.cuda else None
    remedy = (
        "Install version 10.9 or later on a machine with an NVIDIA GPU: pip install "
        f"{package or 'tensorrt-cu12 or tensorrt-cu13, to match the CUDA build of torch there'}."
    )
    try:
        import tensorrt as trt

        # Type stubs alone import as an empty package.
        version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    except (ImportError, AttributeError, OSError) as error:
        raise EachgradError(f"TensorRT is not installed, or cannot be loaded. {remedy}") from error
    if version < _OLDEST:
        raise EachgradError(f"TensorRT {trt.__version__} is too old. {remedy}")


class BuildLog:
    """TensorRT's errors, which it logs and does not raise.

    It keeps the first logger that it is given for the whole process, so there is one.
    """

    _messages: list[str] = []  # noqa: RUF012
    _logger: trt.ILogger | None = None

    def __init__(self) -> None:
        self._messages.clear()
        BuildLog._logger = self.logger = BuildLog._logger or _recorder(self._messages)

    def error(self, message: str) -> EachgradError:
        logged = [f"  TensorRT logged: {line}" for line in self._messages]
        self._messages.clear()
        return EachgradError("\n".join([message, *logged]))


def _recorder(messages: list[str]) -> trt.ILogger:
    import tensorrt as trt

    class Recorder(trt.ILogger):
        def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                messages.append(msg)

    return Recorder()


def _describe(error: trt.ParserError) -> str:
    inside = "".join(f", in function {name}" for name in error.local_function_stack())
    return (
        f"  node {error.node()}, {error.node_operator()} {error.node_name()!r}{inside}: "
        f"{error.code().name}: {error.desc()} ({error.file()}:{error.line()}, {error.func()})"
    )

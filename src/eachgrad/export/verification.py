"""Comparing a file, as ONNX Runtime runs it, with PyTorch."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.export.report import Comparison
from eachgrad.export.storage import summary
from eachgrad.extras import needs_extra


class Mismatch(EachgradError):
    """The file runs, but its values are not PyTorch's."""


@dataclass(frozen=True)
class SizeTrial:
    inputs: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]
    is_example: bool

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(x.shape)}" for name, x in self.inputs.items())


def compare(path: Path, trials: Sequence[SizeTrial], tolerance: float | None) -> list[Comparison]:
    """Raise unless the file gives what is expected. Without a tolerance, compare shapes alone."""
    with _without_telemetry():
        session = _open(path)
    return [_compare(session, trial, tolerance) for trial in trials]


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """ONNX Runtime reports to its maker unless it finds this variable when it first starts."""
    variable = "ORT_DISABLE_TELEMETRY"
    users_own = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if not users_own:
            os.environ.pop(variable, None)


def _open(path: Path) -> Any:
    with needs_extra("export"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors are raised as well as logged.
    try:
        return onnxruntime.InferenceSession(
            path,
            options,
            providers=["CPUExecutionProvider"],
            # In version 1.32 it ends the process on a float16 MatMul after some Transposes.
            disabled_optimizers=["FuseFp16InitializerToFp32NodeTransformer"],
        )
    except Exception as error:
        raise EachgradError(
            f"ONNX Runtime cannot load it: {summary(error)}. Pass dtype=torch.float32 or an "
            "earlier opset, or verify=False if it is meant for another runtime."
        ) from error


def _compare(session: Any, trial: SizeTrial, tolerance: float | None) -> Comparison:
    remedy = (
        "Look for code that behaves differently while it is traced"
        if trial.is_example
        else "Look for code that tracing fixes at the example's size, or pass dynamic='batch' or "
        "dynamic=False"
    )
    try:
        results = session.run(None, {name: x.numpy() for name, x in trial.inputs.items()})
    except Exception as error:
        raise EachgradError(
            f"ONNX Runtime fails at {trial}: {summary(error)}. {remedy}."
        ) from error
    errors = []
    for (name, expected), result in zip(trial.expected.items(), results, strict=True):
        if result.shape != expected.shape:
            raise EachgradError(
                f"at {trial}, {name} has shape {list(result.shape)} in ONNX Runtime but "
                f"{list(expected.shape)} in PyTorch. {remedy}."
            )
        if tolerance is not None:
            errors.append(_error(torch.from_numpy(result), expected))
            if errors[-1] > tolerance:
                raise Mismatch(
                    f"at {trial}, {name} differs from PyTorch's by {errors[-1]:.1e} of its largest "
                    f"value, and the tolerance is {tolerance:g}. {remedy}. If rounding is the "
                    "cause, use float32 or raise the tolerance."
                )
    shapes = tuple(tuple(x.shape) for x in trial.inputs.values())
    return Comparison(shapes, max(errors, default=None))


def _error(result: Tensor, expected: Tensor) -> float:
    if expected.numel() == 0:
        return 0.0
    if not expected.is_floating_point():
        return (result != expected).double().mean().item()
    result, expected = result.double(), expected.double()
    same = (result == expected) | (result.isnan() & expected.isnan())
    difference = (result - expected).abs().masked_fill(same, 0).max().item()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return math.inf if math.isnan(difference) else difference / (largest or 1)

"""Exporting a PyTorch model to ONNX."""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.export.conversion import convert
from eachgrad.export.draws import is_random
from eachgrad.export.forms import CENTRED, PER_CHANNEL_OPSET, STANDARD, check_target
from eachgrad.export.fusion import fuse
from eachgrad.export.lowering import lower
from eachgrad.export.opsets import set_opset
from eachgrad.export.report import Comparison, Report, input_ports, output_ports
from eachgrad.export.storage import StrPath, summary, writing
from eachgrad.export.tensorrt_limits import tensorrt_notes
from eachgrad.export.tracing.calling import FlatModel, on_cpu, standing_in
from eachgrad.export.tracing.capture import Capture, capture, tracing_mode
from eachgrad.export.tracing.conditions import Conditions
from eachgrad.export.tracing.coverage import conditions_of
from eachgrad.export.tracing.half import widen_statistics
from eachgrad.export.tracing.sizes import (
    Dynamic,
    SymbolicSizes,
    choose_axes,
    name_sizes,
    other_inputs,
)
from eachgrad.export.tracing.translation import translate
from eachgrad.export.verification import Mismatch, SizeTrial, compare
from eachgrad.files import check_writable

_FULL_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2


def to_onnx(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    path: StrPath,
    *,
    target: str = "onnx",
    opset: int | None = None,
    dtype: torch.dtype | None = None,
    dynamic: Dynamic = True,
    tolerance: float | None = None,
    verify: bool = True,
    external_data: bool | None = None,
) -> Report:
    """Write the model, as it runs in eval mode, to an ONNX file. The model is left unchanged.

    The file takes its place only after ONNX's checker has passed it, and ONNX Runtime has matched
    PyTorch at the example's size and at another.

    Args:
        model: Any module that ``torch.export`` can capture.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments.
            Each tensor in it, or in an object's attributes, becomes
            an input; anything else is a constant.
        path: The file to write.
        target: "onnx", "onnxruntime", "openvino" or "tensorrt": chooses each GroupNorm's form.
        opset: 17 or later; 21 by default.
        dtype: ``torch.float16`` or ``torch.float32``; by default the model's own.
        dynamic: True for batch and spatial sizes, "batch", False, or a dict from input names to
            axes, such as ``{"x": [0, 2]}`` or ``{"x": {0: "batch", 2: "time"}}``.
        tolerance: The largest error allowed, over an output's largest magnitude: by default
            1e-3, or 2e-2 in float16.
        verify: False skips the comparison, for a model that ONNX Runtime's CPU provider lacks
            an operator for.
        external_data: Whether the weights go into a second file; by default, if they must.
    """
    check_target(target, opset)
    _check_arguments(model, dtype, tolerance)
    path, opset = Path(path), opset or PER_CHANNEL_OPSET
    check_writable(path)
    flat = FlatModel(model, example_inputs)
    example = [on_cpu(tensor, dtype) for tensor in flat.example]
    axes = choose_axes(dynamic, flat.input_names, example)
    half = dtype == torch.float16 or (dtype is None and _has_half(model, example))

    notes: list[str] = []
    with standing_in(model, dtype), tracing_mode():
        output_names = list(_run_example(flat, example))
        captured = capture(flat, example, axes)
        _note_fixed_sizes(flat, captured, notes, insist=isinstance(dynamic, Mapping))
        conditions = conditions_of(flat, captured)
        program = widen_statistics(captured.program)
        graph, state = translate(program, opset, flat.input_names, output_names)
    _refuse_state(state)
    _note_conditions(flat, example, conditions, notes)
    name_sizes(graph, axes)
    fuse(graph)
    set_opset(graph, opset)
    layers = lower(graph, target)
    conditions.enforce(graph)
    _note_limits(tensorrt_notes(graph) if target == "tensorrt" else [], notes)
    ports = input_ports(graph), output_ports(graph)

    trials: list[SizeTrial] = []
    if verify:
        wide = torch.float32 if half else dtype
        trials = _trials(flat, example, captured.sizes, conditions, wide, notes)
        _refuse_lack_of_numbers(trials[0])
        if is_random(graph):
            tolerance = None
            notes.append("The model draws random numbers, so only shapes were compared.")
        elif tolerance is None:
            tolerance = _HALF_TOLERANCE if half else _FULL_TOLERANCE

    def write(check: Callable[[Path, list[SizeTrial], float | None], list[Comparison]]) -> Report:
        with writing(graph, path, notes, external_data=external_data) as draft:
            try:
                comparisons = check(draft, trials, tolerance) if trials else []
            except EachgradError as error:
                raise type(error)(f"{path} was not written: {error}") from error
        return Report(path, target, opset, *ports, tuple(layers), tuple(notes), tuple(comparisons))

    try:
        return write(compare)
    except Mismatch:
        if all(layer.form != STANDARD for layer in layers):
            raise
    # The file may be right, and ONNX Runtime's E[x²] − E[x]² be what is wrong.
    fault = "ONNX Runtime's CPU provider is inaccurate on this model's GroupNormalization"
    if target != "onnx":
        notes.append(f"{fault}, so a centred copy was compared. Run the file in {target} only.")
        return write(_compare_centred)
    notes.append(f"{fault}, so the layers are centred instance norms.")
    fuse(graph)
    lower(graph, "onnxruntime")
    layers = [replace(layer, form=CENTRED) for layer in layers]
    return write(compare)


def _check_arguments(model: nn.Module, dtype: torch.dtype | None, tolerance: float | None) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(
            f"model is a {type(model).__name__}. Give a torch.nn.Module; "
            "for an existing ONNX file, use convert."
        )
    if dtype not in (None, torch.float16, torch.float32):
        raise InvalidArgument(f"Cannot export in {dtype!r}. Give torch.float16 or torch.float32.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InvalidArgument(f"tolerance cannot be {tolerance!r}. Give a number, zero or more.")


def _has_half(model: nn.Module, example: Sequence[Tensor]) -> bool:
    return any(tensor.dtype == torch.float16 for tensor in (*model.parameters(), *example))


def _run_example(flat: FlatModel, example: Sequence[Tensor]) -> dict[str, Tensor]:
    try:
        return flat.run([tensor.clone() for tensor in example])
    except EachgradError:
        raise
    except Exception as error:
        given = ", ".join(
            f"{name} {x.dtype} {list(x.shape)}"
            for name, x in zip(flat.input_names, example, strict=True)
        )
        raise InvalidArgument(
            f"The model fails on example_inputs ({given}): {summary(error)}. Give inputs that it "
            "accepts; for another dtype, let tensors made in forward take their input's."
        ) from error


def _warn(message: str, notes: list[str]) -> None:
    """Warn at the line that called ``to_onnx``, from a function that it calls, and keep a note."""
    notes.append(message)
    warnings.warn(message, stacklevel=4)


def _refuse_state(changed: Sequence[str]) -> None:
    if changed:
        raise EachgradError(
            f"The model changes its buffer {changed[0]}, and its outputs use it. An ONNX file has "
            "no state, so only a first run could be right. Make it an input and an output."
        )


def _refuse_lack_of_numbers(trial: SizeTrial) -> None:
    for name, expected in trial.expected.items():
        if expected.numel() and expected.isnan().all():
            raise InvalidArgument(
                f"{name} is all NaN on the example, so a comparison would show nothing. "
                "Give a realistic example, within the range of the file's type."
            )


def _note_conditions(
    flat: FlatModel, example: Sequence[Tensor], conditions: Conditions, notes: list[str]
) -> None:
    if not conditions.hold_for(example):
        raise EachgradError(
            f"The model treats a size of one apart ({'; '.join(conditions.by_line)}), so that size "
            "cannot be dynamic. Give a larger example, or leave that axis out of dynamic."
        )
    for line, condition in conditions.described(flat.input_names).items():
        _warn(
            f"The model's code depends on a size ({line}), and tracing keeps the example's case. "
            f"The file fails on other inputs: it needs {condition}.",
            notes,
        )


def _note_limits(limits: Sequence[str], notes: list[str]) -> None:
    for limit in limits:
        _warn(limit, notes)


def _note_fixed_sizes(
    flat: FlatModel, captured: Capture, notes: list[str], *, insist: bool
) -> None:
    """By default any axis is tried, so only a fixed batch is news; a named axis must be dynamic."""
    for index, axis in captured.fixed:
        name, size = flat.input_names[index], captured.sizes[index][axis]
        problem = f"The model fixes axis {axis} of {name} at {size}"
        if insist:
            raise EachgradError(
                f"{problem}, so it cannot be dynamic. Leave it out of dynamic, or remove what "
                "fixes it: a layer of that size, or len() or int() of the size."
            )
        if axis == 0:
            _warn(f"{problem}. If that is the batch, look for len() or int() of its size.", notes)


def _trials(
    flat: FlatModel,
    example: Sequence[Tensor],
    sizes: SymbolicSizes,
    conditions: Conditions,
    dtype: torch.dtype | None,
    notes: list[str],
) -> list[SizeTrial]:
    """PyTorch's results, in ``dtype``, on the example and at the first other size that it takes."""

    def trial(inputs: Sequence[Tensor]) -> SizeTrial:
        expected = _run_example(flat, [on_cpu(tensor, dtype) for tensor in inputs])
        return SizeTrial(
            dict(zip(flat.input_names, inputs, strict=True)), expected, inputs is example
        )

    with standing_in(flat.model, dtype):
        trials, refused = [trial(example)], False
        for inputs in filter(conditions.hold_for, other_inputs(example, sizes)):
            try:
                trials.append(trial(inputs))
                break
            except EachgradError:
                refused = True
    pairs = zip(example, trials[-1].inputs.values(), strict=True)
    if refused and all(a.shape[1:] == b.shape[1:] for a, b in pairs):
        notes.append(
            "The model rejects inputs of twice and of half the example's size in PyTorch, so those "
            "were not compared. If it takes one size only, say so with dynamic='batch' or False."
        )
    return trials


def _compare_centred(
    draft: Path, trials: list[SizeTrial], tolerance: float | None
) -> list[Comparison]:
    with tempfile.TemporaryDirectory(dir=draft.parent) as folder:
        twin = convert(draft, Path(folder, draft.name), target="onnxruntime")
        return compare(twin.path, trials, tolerance)

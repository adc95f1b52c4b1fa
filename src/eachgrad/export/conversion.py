"""Converting and inspecting existing ONNX files."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, TopologicalSortPass

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.export.editing import MARKER_DOMAIN
from eachgrad.export.forms import LOWEST_OPSET, PER_CHANNEL_OPSET, check_target
from eachgrad.export.fusion import fuse
from eachgrad.export.inference import infer_types
from eachgrad.export.lowering import describe, lower
from eachgrad.export.opsets import set_opset
from eachgrad.export.report import Report, input_ports, output_ports
from eachgrad.export.storage import StrPath, load, refuse_to_overwrite, summary, writing
from eachgrad.export.tensorrt_limits import tensorrt_notes
from eachgrad.files import check_writable


def convert(
    source: StrPath,
    destination: StrPath,
    *,
    target: str = "onnx",
    opset: int | None = None,
    external_data: bool | None = None,
) -> Report:
    """Rewrite every GroupNorm of an ONNX file into the form that ``target`` runs best.

    Args:
        source: The file to read. It may be the destination too.
        destination: The file to write. It is replaced whole, once ONNX's checker has passed it.
        target: "onnx", "onnxruntime", "openvino" or "tensorrt".
        opset: 17 or later. By default the source's, raised to what the target's form needs.
        external_data: Whether the weights go into a second file. By default they do if the
            source's did, or if they are too large for one file.
    """
    check_target(target, opset)
    source, destination = Path(source), Path(destination)
    check_writable(destination)
    model, data_files = load(source)
    refuse_to_overwrite(destination, source, data_files)
    with _blaming(source):
        well_typed, notes = _mark(model)
        current = model.opset_imports[""]
        if opset is None:
            opset = current if target == "onnxruntime" else max(current, PER_CHANNEL_OPSET)
        set_opset(model, opset)
        layers = lower(model, target)
    notes += tensorrt_notes(model) if target == "tensorrt" else []
    with writing(
        model,
        destination,
        notes,
        external_data=(bool(data_files) or None) if external_data is None else external_data,
        # Runtimes load many files that strict inference rejects. Lowering needs its type checks.
        check_types=well_typed or opset < current,
    ):
        ports = input_ports(model), output_ports(model)
    return Report(destination, target, opset, *ports, tuple(layers), tuple(notes))


def inspect(path: StrPath) -> Report:
    """Describe an ONNX file: its inputs, its outputs, and the form of each GroupNorm in it."""
    path = Path(path)
    model, _ = load(path)
    opset, ports = model.opset_imports.get("", 0), (input_ports(model), output_ports(model))
    with _blaming(path):
        _, notes = _mark(model)
        return Report(path, None, opset, *ports, tuple(describe(model)), tuple(notes))


def _mark(model: ir.Model) -> tuple[bool, list[str]]:
    """Put a marker in each GroupNorm's place. Return whether strict inference passed, and notes."""
    model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", LOWEST_OPSET))
    if model.ir_version < 4:
        # Every initializer had to be listed as an input then, and was a constant nonetheless.
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
        model.ir_version = 4
    if model.functions:
        InlinePass()(model)
        NameFixPass()(model)
    TopologicalSortPass()(model)
    set_opset(model, max(model.opset_imports[""], LOWEST_OPSET))
    well_typed = infer_types(model)
    notes = fuse(model)
    foreign = Counter(
        f"{node.domain}.{node.op_type}"
        for node in model.graph.all_nodes()
        if node.domain not in ("", "ai.onnx.ml", MARKER_DOMAIN)
    )
    if foreign:
        listed = ", ".join(f"{count} x {name}" for name, count in foreign.items())
        notes.append(f"Operators outside the standard stay as they are: {listed}.")
    return well_typed, notes


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A file that parses can still be malformed in any way, and each library has its own errors."""
    try:
        yield
    except EachgradError as error:
        raise type(error)(f"{path}: {error}") from error
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgument(
            f"Cannot follow the graph in {path}: {summary(error)}. "
            "Check it with onnx.checker.check_model, and export it again if it is damaged."
        ) from error

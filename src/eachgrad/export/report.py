"""What an export, a conversion or an inspection found and did."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir


@dataclass(frozen=True)
class Port:
    """An input or output of a file. A dynamic size is its name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name}: {self.dtype}"
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype} [{sizes}]"


@dataclass(frozen=True)
class Layer:
    """One GroupNorm: the form in which it was found, and the form that it has in the file."""

    name: str
    groups: int
    channels: int | None
    epsilon: float
    found: str
    form: str


@dataclass(frozen=True)
class Comparison:
    """ONNX Runtime against PyTorch at one size.

    ``error`` is the largest difference in an output over that output's largest magnitude; for
    integers and booleans, the share that differ. It is None if the model draws random numbers.
    """

    shapes: tuple[tuple[int, ...], ...]
    error: float | None

    def __str__(self) -> str:
        result = "shapes agree" if self.error is None else f"error {self.error:.1e}"
        return f"{result} at {', '.join(str(list(shape)) for shape in self.shapes)}"


@dataclass(frozen=True)
class Report:
    """A file's interface and GroupNorm layers, and how it compared with PyTorch. Print it."""

    path: Path
    target: str | None
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[Layer, ...]
    notes: tuple[str, ...] = ()
    comparisons: tuple[Comparison, ...] = ()

    @property
    def forms(self) -> dict[str, int]:
        """How many layers have each form."""
        return dict(Counter(layer.form for layer in self.layers))

    @property
    def error(self) -> float | None:
        """The largest error of the comparisons, or None if no values were compared."""
        return max((c.error for c in self.comparisons if c.error is not None), default=None)

    def __str__(self) -> str:
        target = f", for {self.target}" if self.target else ""
        kinds = Counter(
            layer.form if layer.found == layer.form else f"{layer.found} -> {layer.form}"
            for layer in self.layers
        )
        rows = [
            *(("input", str(port)) for port in self.inputs),
            *(("output", str(port)) for port in self.outputs),
            *(("GroupNorm", f"{count} x {kind}") for kind, count in kinds.items()),
            *([] if kinds else [("GroupNorm", "none")]),
            *(("compared", str(comparison)) for comparison in self.comparisons),
            *(("note", note) for note in self.notes),
        ]
        lines = [f"  {label:<11}{text}" for label, text in rows]
        return "\n".join([f"{self.path}: opset {self.opset}{target}", *lines])


def input_ports(model: ir.Model) -> tuple[Port, ...]:
    """The inputs that a caller must supply."""
    return tuple(_port(value) for value in model.graph.inputs if not value.is_initializer())


def output_ports(model: ir.Model) -> tuple[Port, ...]:
    return tuple(_port(value) for value in model.graph.outputs)


def _port(value: ir.Value) -> Port:
    dtype = value.dtype
    name = "unknown" if dtype in (None, ir.DataType.UNDEFINED) else str(dtype.numpy())
    if value.shape is None:
        return Port(str(value.name), name, None)
    sizes = tuple(size if isinstance(size, int) else size.value for size in value.shape)
    return Port(str(value.name), name, sizes)

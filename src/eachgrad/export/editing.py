"""Small edits to an ONNX graph, and the marker that stands for a GroupNorm between two forms."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

# A marker is GroupNorm(x, scale?, bias?) in this domain: channels first, with scale and bias per
# channel and of x's type. Changes of opset pass it by, and no written file has one.
MARKER_DOMAIN = "eachgrad"


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node.domain == "" and node.op_type in op_types


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these standard operators."""
    return value.producer() if is_op(value.producer(), *op_types) else None


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional_operand(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def sole_user(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value's contents, if there is just one."""
    users = [use.node for use in value.uses() if not (is_op(use.node, "CastLike") and use.idx)]
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def markers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == MARKER_DOMAIN]


class Names:
    """Hands out names that no value or node of the model has, in any of its graphs."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(1))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self._taken)
        self._taken.add(name)
        return name


class Splice:
    """Adds nodes just before an anchor. The nodes that they replace are left without users."""

    def __init__(self, anchor: ir.Node, names: Names, stem: str | None = None) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self._anchor, self._graph, self._names = anchor, anchor.graph, names
        self.stem = stem or anchor.name or anchor.op_type

    def op(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        name = self._names.fresh(f"{self.stem}/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name)
        node.outputs[0].name = self._names.fresh(f"{name}_output")
        self._graph.insert_before(self._anchor, node)
        return node.outputs[0]

    def constant(self, label: str, data: ArrayLike, dtype: ir.DataType) -> ir.Value:
        name = self._names.fresh(f"{self.stem}/{label}")
        tensor = ir.tensor(np.array(data, dtype=dtype.numpy(), order="C"), name=name)
        value = ir.val(name, dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def ints(self, label: str, data: Sequence[int]) -> ir.Value:
        return self.constant(label, data, ir.DataType.INT64)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """Transpose, or undo the Transpose that made the value."""
        before = made_by(value, "Transpose")
        if before is not None and undoes(before, order):
            return operand(before, 0)
        result = self.op("Transpose", value, perm=list(order))
        result.type = value.type
        if value.shape is not None:
            result.shape = ir.Shape([value.shape[axis] for axis in order])
        return result

    def marker(
        self,
        x: ir.Value,
        scale: ir.Value | None,
        bias: ir.Value | None,
        *,
        groups: int,
        epsilon: float,
        dtype: ir.DataType,
        found: str,
    ) -> ir.Value:
        result = self.op(
            "GroupNorm",
            x,
            scale,
            bias,
            domain=MARKER_DOMAIN,
            num_groups=groups,
            epsilon=float(epsilon),
            dtype=int(dtype),
            found=found,
            layer=self.stem,
        )
        result.dtype, result.shape = dtype, x.shape
        return result

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let ``new``, which this splice made, take over the name and the users of ``old``."""
        name, old.name = old.name, self._names.fresh(f"{old.name}_replaced")
        new.name = name
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def undoes(transpose: ir.Node, order: Sequence[int]) -> bool:
    return np.array_equal(attribute(transpose, "perm", ()), np.argsort(order))

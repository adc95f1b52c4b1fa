"""Where the samples lie in the model's outputs, and in what the loss is given.

BackPACK takes dimension 0 at every module. Here the engine follows them down from the outputs, so
only the outputs have to say, and the layers bear witness.
"""

from collections.abc import Collection, Iterator
from math import prod

from torch import nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.curvature.jacobian import Jacobian
from eachgrad.curvature.point import Point
from eachgrad.errors import InvalidArgument
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Shape


def jacobian_at(backward: Backward, edge: Edge, layout: Layout) -> Jacobian:
    if (edge, layout) not in backward.cache:
        point = Point(edge, layout, backward.roots)
        backward.cache[edge, layout] = Jacobian(point, backward.parameters)
    jacobian: Jacobian = backward.cache[edge, layout]
    return jacobian


def reached(jacobians: Collection[Jacobian]) -> set[str]:
    """The names of the parameters that lie below any of them."""
    plans = [jacobian.plan for jacobian in jacobians]
    return {
        n for plan in plans for n, edge in plan.targets.items() if edge[0] in plan.graph.outputs
    }


def common_count(jacobians: Collection[Jacobian]) -> int:
    counts = sorted({jacobian.point.count for jacobian in jacobians})
    if len(counts) > 1:
        raise InvalidArgument(
            f"The loss uses outputs with {counts[0]} and with {counts[-1]} rows, so they cannot "
            "be the same samples. Run one backward pass for each batch."
        )
    return counts[0]


def candidates(shape: Shape, count: int) -> Iterator[Layout]:
    """The ways in which ``count`` samples may lie along one dimension, alone or folded."""
    for dim, size in enumerate(shape):
        if size % count == 0:
            for run in dict.fromkeys([size // count, 1]):
                yield Layout.along(shape, dim, count, run)


def at_output(backward: Backward, edge: Edge) -> Jacobian:
    """For one of ``backward.outputs``."""
    calls = backward.layers_ending_at(edge)
    for call in calls:
        if (dim := _declared_dim(call, backward.index_at(call, edge))) is not None:
            shape = backward.shape_at(call, edge)
            if len(shape) < 3:
                raise InvalidArgument(
                    f"The loss uses the packed or unbatched output of a {_kind(call)}, which does "
                    "not show the samples. Extend the whole model, and give it a batch."
                )
            return jacobian_at(backward, edge, Layout.along(shape, dim, shape[dim]))
    shape = backward.shape_at(calls[-1], edge)
    if not prod(shape):
        raise InvalidArgument("The model's output is empty. Run at least one sample.")
    usual = _with_batch_first_input(backward, edge, calls[-1])
    time_first = (call for call in backward.calls if _declared_dim(call, 0) == 1)
    witness = next((call for call in time_first if _contradicts(backward, call, usual)), None)
    if witness is None:
        return usual
    for layout in candidates(shape, witness.output_shapes[0][1]):
        if not _contradicts(backward, witness, other := jacobian_at(backward, edge, layout)):
            return other
    if "BatchNorm" in (usual.plan.ownership.interaction or ""):
        return usual
    raise InvalidArgument(
        f"The model has a time-first {_kind(witness)}, and its samples cannot be found in the "
        f"output, of shape {list(shape)}. Return the output with the batch on dimension 0."
    )


def _with_batch_first_input(backward: Backward, edge: Edge, call: ModuleCall) -> Jacobian:
    """The output's rows, unless the layers show that the module has moved its input's rows."""
    shape, given = backward.shape_at(call, edge), next(iter(call.input_shapes), ())
    folded = any(prod(given[:rank]) == shape[0] for rank in range(2, len(given) + 1))
    count = given[0] if folded else shape[0]
    by_rows = jacobian_at(backward, edge, Layout(prod(shape) // count, count))
    if not given or not (folded or all(s[0] == given[0] for s in call.input_shapes if s)):
        return by_rows
    witnesses = _layers_with_rows(backward, by_rows, given[0])
    owned = witnesses.keys() & by_rows.plan.ownership.layouts.keys()
    for witness, batch_first in witnesses.items():
        for layout in candidates(shape, given[0]):
            jacobian = jacobian_at(backward, edge, layout)
            found = jacobian.plan.ownership.layouts
            # Of a product of two towers, the columns would suit one as the rows do the other.
            if layout.period == 1 or (found.get(witness) == batch_first and owned <= found.keys()):
                return jacobian
    return by_rows


def _layers_with_rows(backward: Backward, above: Jacobian, count: int) -> dict[Edge, Layout]:
    """The outputs of trainable modules that have ``count`` rows, earliest first, row by row."""
    layouts = {}
    for call in sorted(backward.calls, key=lambda call: call.finished):
        edge, shape = backward.edge(call.outputs[0]), call.output_shapes[0]
        is_layer = shape[:1] == (count,) and backward.parameters_of(call.module)
        if is_layer and edge is not None and edge[0] in above.plan.graph.outputs:
            layouts[edge] = Layout.along(shape, 0, count)
    return layouts


def _kind(call: ModuleCall) -> str:
    return type(call.module).__name__


def _declared_dim(call: ModuleCall, index: int) -> int | None:
    """The samples' dimension in an output of the modules that have ``batch_first``."""
    module = call.module
    if not isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
        return None
    return int(not module.batch_first if index == 0 else isinstance(module, nn.RNNBase))


def _contradicts(backward: Backward, call: ModuleCall, jacobian: Jacobian) -> bool:
    """Whether a time-first module would have its samples anywhere but on dimension 1."""
    for index, (key, shape) in enumerate(zip(call.outputs, call.output_shapes, strict=True)):
        edge = backward.edge(key)
        below = edge is not None and edge[0] in jacobian.plan.graph.outputs
        if edge is not None and below and len(shape) == 3 and _declared_dim(call, index) == 1:
            layout = jacobian.plan.ownership.layouts.get(edge)
            if layout is not None and layout.period == 1:
                return shape[1] > 1
            return layout is None or (layout.axis(shape) or (0, 0))[0] != 1
    return False

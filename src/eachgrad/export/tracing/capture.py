"""Capturing a model with torch.export, with as many dynamic sizes as it allows."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.export.storage import summary
from eachgrad.export.tracing.branches import Decisions
from eachgrad.export.tracing.calling import FlatModel
from eachgrad.export.tracing.sizes import Axes, SymbolicSizes, traced_sizes, without_ones


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    sizes: SymbolicSizes
    fixed: list[tuple[int, int]]  # (input, axis): asked to be dynamic, but fixed by the model
    inputs: Sequence[Tensor]
    axes: Axes
    decisions: Decisions


def capture(model: FlatModel, example: Sequence[Tensor], axes: Axes) -> Capture:
    """Call this, and translate its result, under ``tracing_mode``."""
    ones = [
        (i, a) for i, open_axes in enumerate(axes) for a in open_axes if example[i].shape[a] == 1
    ]
    enlarged = without_ones(example, axes)
    if not ones or _runs(model, enlarged):
        result = _capture(model, enlarged, axes)
        if set(ones).isdisjoint(result.fixed):
            return result
        ones = [place for place in ones if place in result.fixed]
    # The model needs these sizes to be one, as they are in the example.
    rest = [
        {a: name for a, name in given.items() if (i, a) not in ones} for i, given in enumerate(axes)
    ]
    result = capture(model, example, rest)
    return replace(result, fixed=sorted(ones + result.fixed))


@contextmanager
def tracing_mode() -> Iterator[None]:
    """The settings of torch.onnx.export's own capture, and none of its remarks about itself.

    With them, a size that happens to be one inside the model stays dynamic, and so does the length
    of a recurrent layer's input.
    """
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")

    def is_relevant(record: logging.LogRecord) -> bool:
        return "torchvision" not in record.getMessage()

    with ExitStack() as stack:
        stack.enter_context(internals.exporting_any_size())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*(LeafSpec|_flat_weights|_check_is_size)")
        logger.addFilter(is_relevant)
        stack.callback(logger.removeFilter, is_relevant)
        yield


def _runs(model: FlatModel, inputs: Sequence[Tensor]) -> bool:
    try:
        model.run([tensor.clone() for tensor in inputs])
    except Exception:  # A model may reject a size in any way.
        return False
    return True


def traced(
    model: FlatModel, inputs: Sequence[Tensor], axes: Axes, decisions: Decisions
) -> ExportedProgram:
    shapes = [dict.fromkeys(open_axes, Dim.AUTO) for open_axes in axes]
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    with model.register_forward_pre_hook(lambda _, args: decisions.watch(*args)):
        return torch.export.export(model, (copies,), dynamic_shapes=(shapes,))


def _capture(model: FlatModel, inputs: Sequence[Tensor], axes: Axes) -> Capture:
    decisions = Decisions()
    try:
        program = traced(model, inputs, axes, decisions)
    except Exception as error:
        raise EachgradError(
            f"torch.export cannot capture {type(model.model).__name__}: {summary(error)}. "
            + _remedy(model.model)
        ) from error
    sizes = traced_sizes(program)
    fixed = [
        (i, a) for i, open_axes in enumerate(axes) for a in open_axes if type(sizes[i][a]) is int
    ]
    _refuse_groups_by_batch(program, [sizes[index][0] for index, axis in fixed if axis == 0])
    return Capture(program, sizes, fixed, inputs, axes, decisions)


def _remedy(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return f"{name or 'The model'} is TorchScript: use the module that it was made from."
    return (
        "Write branches on a tensor's values with torch.where or torch.cond; "
        "if a size is at fault, pass dynamic='batch' or dynamic=False."
    )


def _refuse_groups_by_batch(program: ExportedProgram, fixed_batches: Sequence[int]) -> None:
    """Raise at a convolution that has a group, and a weight, for each sample."""
    computed = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        if any(source.name in computed for source in node.all_input_nodes):
            computed.add(node.name)
        schema = internals.schema(node.target)
        if schema is None or "conv" not in schema.name:
            continue
        arguments = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
        groups, weight = {**arguments, **node.kwargs}.get("groups", 1), arguments.get("weight")
        if isinstance(groups, fx.Node):
            groups = groups.meta["val"]
        if isinstance(groups, torch.SymInt) and not groups.node.expr.is_Integer:
            by_batch = True
        else:
            by_batch = any(int(groups) % batch == 0 for batch in fixed_batches if batch > 1)
        if by_batch and isinstance(weight, fx.Node) and weight.name in computed:
            raise EachgradError(
                f"{_place(node)} runs a convolution with one group for each sample, but ONNX fixes "
                "the number of groups, so the batch size could not vary. Use "
                "eachgrad.nn.functional.modulated_conv, which gives the same result for any "
                "batch, or pass dynamic=False."
            )


def _place(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1].partition(".")[2] if paths else "") or "The model"

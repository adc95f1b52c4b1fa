"""Winograd in place of a trace's stock convolutions, where no record can reach another by it."""

from typing import Any

import torch
from torch import fx

from eachgrad.kernels import convolution
from eachgrad.kernels.convolution import Geometry
from eachgrad.kernels.operators import packed
from eachgrad.privacy.tracing.calls import RecordedCall

aten = torch.ops.aten


def suits(func: Any, args: Any, result: Any) -> bool:
    if func is not aten.convolution.default or args[6]:
        return False
    x, weight, _, stride, padding, dilation, _, _, groups = args
    geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
    is_packed = result.is_contiguous() or result.movedim(1, -1).is_contiguous()
    return is_packed and convolution.may_tune_outputs(x, weight, result, geometry)


def settings(line: RecordedCall, weight_shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    """The tuned operator's last arguments."""
    given: Any = line.call.args
    geometry = Geometry.of(weight_shape, given[3], given[4], given[5], given[8])
    return tuple(packed(geometry)), line.results[0].strides[1] == 1


def add_to(graph: fx.Graph, args: tuple[Any, ...]) -> fx.Node:
    x, weight, bias, geometry, channels_last = args
    tuned = torch.ops.eachgrad.winograd_outputs.default
    output = graph.call_function(tuned, (x, weight, geometry, channels_last))
    if bias is None:
        return output
    by_channel = graph.call_function(aten.view.default, (bias, [-1, *[1] * (len(geometry) // 4)]))
    return graph.call_function(aten.add.Tensor, (output, by_channel))

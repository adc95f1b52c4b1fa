"""Matrix products. Contracting over the split dimension costs one all-reduce of the result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.parallel.collectives import all_sum
from eachgrad.parallel.split_tensor import (
    SplitTensor,
    TorchFunction,
    name_of,
    part,
    rule,
    split_among,
)

Labels = Sequence[str | int]  # one for each dimension, as in einsum


def _contract(
    func: TorchFunction, name: str, operands: Sequence[tuple[Tensor, Labels]], output: Labels
) -> Any:
    lead = max(split_among([x for x, _ in operands]), key=lambda x: x.numel())
    partition = lead.partition
    label = next(labels[partition.dim] for x, labels in operands if x is lead)
    dims = [labels.index(label) if label in labels else None for _, labels in operands]
    for index, ((x, labels), dim) in enumerate(zip(operands, dims, strict=True)):
        if dim is not None and (x.shape[dim] != partition.size or labels.count(label) > 1):
            if x.shape[dim] != 1 or not isinstance(label, int):
                return NotImplemented
            dims[index] = None  # a batch dimension that broadcasts
    result = func(
        *(part(x, partition, dim, name) for (x, _), dim in zip(operands, dims, strict=True))
    )
    if label in output:
        return SplitTensor(result, partition.moved(output.index(label)))
    return all_sum(result, partition.ranks)


def _batch(count: int) -> list[int]:
    return list(range(-count, 0))


@rule(F.linear)
def linear(func: TorchFunction, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or not split_among(input, weight):
        return NotImplemented
    batch = _batch(input.ndim - 1)
    operands = [(input, [*batch, "in"]), (weight, ["out", "in"])]
    result = _contract(func, "linear", operands, [*batch, "out"])  # type: ignore[arg-type]
    return result if bias is None or result is NotImplemented else result + bias.to(result.dtype)


@rule("matmul", "mm", "bmm", "__matmul__")
def matmul(func: TorchFunction, input: Tensor, other: Tensor) -> Any:
    rows, columns = ["row"][: input.ndim - 1], ["column"][: other.ndim - 1]
    left: Labels = [*_batch(input.ndim - 2), *rows, "inner"]
    right: Labels = [*_batch(other.ndim - 2), "inner", *columns]
    output: Labels = [*_batch(max(input.ndim, other.ndim) - 2), *rows, *columns]
    return _contract(func, name_of(func), [(input, left), (other, right)], output)


@rule(torch.einsum)
def einsum(func: TorchFunction, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->")
    if [getattr(x, "ndim", None) for x in operands] != [len(term) for term in inputs.split(",")]:
        return NotImplemented
    labelled = list(zip(operands, inputs.split(","), strict=True))
    return _contract(lambda *parts: func(equation, *parts), "einsum", labelled, output)

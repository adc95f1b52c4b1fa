"""Indexing with tensors. Along the samples it may reorder them, so there a probe decides."""

import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Step, Verdict, derives


@derives("Gather IndexSelect IndexAdd IndexCopy IndexFill Scatter ScatterAdd ScatterReduce")
def along_one_dimension(step: Step) -> Verdict:
    return step.unless(step.dim in step.dims("dim"))


@derives("Embedding")
def embedding(step: Step) -> Verdict:
    return SHARED if step.dim < len(step.shape) - 1 else step.to(1)


@derives("EmbeddingBag")
def embedding_bag(step: Step) -> Verdict:
    return SHARED if step.slot == 0 and step.dim == 0 else UNKNOWN


@derives("Index UnsafeIndex")
def advanced_index(step: Step) -> Verdict:
    indices: dict[int, Tensor] = {
        dim: index
        for dim, index in enumerate(nodes.Saved().read(step.node, "indices"))
        if index is not None
    }
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return step.unless(step.dim >= min(indices) or len(indices) > 1)
    whole = [dim for dim in range(len(step.input_shape)) if dim not in indices]
    rank = len(step.shape) - len(whole)
    # The indices' dimensions stand where they were if adjacent, and otherwise come first.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    if not first <= step.dim < first + rank:
        return step.to(whole[step.dim if step.dim < first else step.dim - rank])
    # `logits[arange(N), labels]` keeps each sample in its own row.
    length = step.shape[step.dim]
    trailing = [1] * (first + rank - 1 - step.dim)
    for dim, index in indices.items():
        in_order = torch.arange(length, device=index.device).view(-1, *trailing)
        if step.input_shape[dim] == length and bool((index == in_order).all()):
            return step.to(dim)
    return UNKNOWN

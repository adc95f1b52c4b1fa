"""Loss functions, for a model that computes its own loss and so never gathers its output."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from eachgrad.parallel.operations.pointwise import pointwise
from eachgrad.parallel.split_tensor import SplitTensor, TorchFunction, name_of, part, rule, whole


def _is_legacy(options: dict[str, Any]) -> bool:
    return options.get("size_average") is not None or options.get("reduce") is not None


@rule(
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy),
    F.binary_cross_entropy_with_logits,
)
def pointwise_loss(
    func: TorchFunction, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
) -> Any:
    divides_by_weights = options.get("weight") is not None and "entropy" not in name_of(func)
    if _is_legacy(options) or divides_by_weights or input.shape != target.shape:
        return NotImplemented
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented
    losses = pointwise(func, input, target, reduction="none", **options)
    return (
        losses if losses is NotImplemented or reduction == "none" else getattr(losses, reduction)()
    )


@rule(F.cross_entropy, F.nll_loss)
def class_loss(
    func: TorchFunction,
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    """Scores ``[N, classes, *size]``, split along one of the last dimensions."""
    if not isinstance(input, SplitTensor) or input.partition.dim < 2 or _is_legacy(options):
        return NotImplemented
    name, partition, is_soft = name_of(func), input.partition, target.is_floating_point()
    expected = input.shape if is_soft else input.shape[:1] + input.shape[2:]
    if target.shape != expected or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    weight = None if weight is None else whole(weight, name)
    labels = part(target, partition, partition.dim if is_soft else partition.dim - 1, name)
    options |= {"weight": weight, "ignore_index": ignore_index, "reduction": "none"}
    losses = SplitTensor(func(input.local, labels, **options), partition.moved(partition.dim - 1))
    if reduction != "mean" or is_soft:
        return losses if reduction == "none" else getattr(losses, reduction)()
    counted = labels != ignore_index
    shares = counted if weight is None else counted * weight[labels.long() * counted]
    return losses.sum() / SplitTensor(shares, losses.partition).sum()

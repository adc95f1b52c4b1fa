"""``per_record``: one loss for each record, from a criterion that returns a scalar."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from eachgrad import internals
from eachgrad.errors import InvalidArgument
from eachgrad.internals import functorch, tree_flatten, tree_unflatten
from eachgrad.precision import widened

_CLASS_LOSSES: dict[Any, inspect.Signature] = {
    loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)
}


def per_record(criterion: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function whose loss n is ``criterion(outputs[n : n + 1], targets[n : n + 1])``.

    The criterion sees each record alone, so every mean and count in it is that record's own. It
    runs once, under ``torch.vmap``, where it can, and otherwise once for each record.

    Tensors among the positional arguments, also within lists, tuples and dicts, have the records on
    dimension 0. Keyword arguments reach the criterion whole. A cross-entropy whose labels are all
    ignored is 0, not NaN. If ``criterion`` is a module, ``to`` on the result moves it.

    >>> losses = per_record(nn.MSELoss())
    >>> losses(torch.tensor([[1.0, 3.0], [2.0, 2.0]]), torch.zeros(2, 2))
    tensor([5., 4.])
    """
    if isinstance(criterion, type) or not callable(criterion):
        raise InvalidArgument(
            f"criterion is {criterion!r}. Pass a function, or a module that has been built, such "
            "as nn.CrossEntropyLoss()."
        )
    return _PerRecord(criterion)


class _PerRecord(nn.Module):
    def __init__(self, criterion: Callable[..., Tensor]) -> None:
        super().__init__()
        self.criterion = criterion

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        leaves, structure = tree_flatten(args)
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim]
        tensors = [as_autocast_would(leaves[place]) for place in places]
        if len({len(tensor) for tensor in tensors}) != 1:
            raise InvalidArgument(
                f"The positional arguments' tensors have shapes {[list(x.shape) for x in tensors]}"
                ", but each must have the records on dimension 0. Flatten inside the criterion, "
                "and pass by keyword what all records share."
            )
        if not len(tensors[0]):
            return tensors[0].unsqueeze(1).flatten(1).sum(1)

        def loss_of(*record: Tensor) -> Tensor:
            # A criterion may write to its labels, and must find them whole if it runs again.
            own = {
                n: x if is_output else x.clone()
                for n, x, is_output in zip(places, record, outputs, strict=True)
            }
            given = tree_unflatten([own.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
            with _OneRecord(record[0]):
                return _scalar(self.criterion(*given, **kwargs))

        outputs = [tensor.requires_grad for tensor in tensors]
        losses = _vectorised(loss_of, tensors)
        if losses is None:
            records = zip(*(tensor.split(1) for tensor in tensors), strict=True)
            losses = torch.stack([loss_of(*record) for record in records])
        return losses


def _vectorised(loss_of: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor | None:
    """None if the criterion cannot run under vmap, as when it branches on a value."""
    if not all(map(can_map, tensors)):
        return None
    versions = [(x, internals.version(x)) for x in tensors if x.requires_grad]
    try:
        plain = (x if type(x) is Tensor else x.as_subclass(Tensor) for x in tensors)
        losses: Tensor = torch.vmap(loss_of, randomness="different")(*(x[:, None] for x in plain))
    except (InvalidArgument, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If the fault is the criterion's own, the loop meets it again.
        if any(internals.version(x) != version for x, version in versions):
            raise InvalidArgument(
                "The criterion changes the model's outputs in place, so it cannot run on each "
                "record in turn. Let it work on outputs.clone()."
            ) from error
        return None
    return losses


def can_map(tensor: Tensor) -> bool:
    """vmap drops a tensor's class. MONAI's only carries notes, but another's may do arithmetic."""
    return type(tensor) is Tensor or type(tensor).__name__ == "MetaTensor"


def as_autocast_would(tensor: Tensor) -> Tensor:
    """Autocast computes losses in float32, but vmap takes them apart before it sees them."""
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return widened(tensor) if is_on else tensor


def _scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InvalidArgument(
            f"The criterion must return one number, as a tensor, but for one record it returned "
            f'{found}. Give it reduction="mean" or "sum".'
        )
    return loss.reshape(()) if loss.ndim else loss


class _OneRecord(TorchFunctionMode):
    def __init__(self, like: Tensor) -> None:
        self._like = like if functorch.is_batchedtensor(like) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return for_one_record(func, args, kwargs or {}, self._like)


def for_one_record(func: Any, args: Any, kwargs: dict[str, Any], mapped: Tensor | None) -> Any:
    """Make a torch call, spelt so that vmap can run it. Under vmap, give any ``mapped`` tensor."""
    if func in _CLASS_LOSSES:
        return _class_loss(func, _CLASS_LOSSES[func].bind(*args, **kwargs).arguments)
    if mapped is None:
        return func(*args, **kwargs)
    if func is Tensor.scatter_:
        return args[0].copy_(Tensor.scatter(*args, **kwargs))
    result = func(*args, **kwargs)
    # These are often filled with labels, random draws or a total. Each record needs its own.
    is_blank = func in (torch.zeros, torch.empty) or (
        func is torch.tensor and args and type(args[0]) is float and not args[0]
    )
    if is_blank and not result.requires_grad and "out" not in kwargs:
        device = result.device if result.ndim else mapped.device  # Any device takes a CPU scalar.
        return mapped.new_zeros(result.shape, dtype=result.dtype, device=device)
    return result


def _class_loss(loss: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    """torch's own mean selects labels by a mask, and divides by zero if all are ignored."""
    labels, weight = given["target"], given.get("weight")
    is_mean = given.get("reduction", "mean") == "mean"
    is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
    if labels.is_floating_point() or is_legacy or not is_mean:
        return loss(**given)
    total = _summed(loss, given | {"reduction": "none"})
    counts = labels != given.get("ignore_index", -100)
    if weight is not None:
        counts = weight[labels.long() * counts] * counts
    count: Tensor = counts.sum(dtype=total.dtype)
    return total / (count.clamp(min=1) if weight is None else count.masked_fill(count == 0, 1))


def _summed(loss: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    """In one call of torch's kernel for all the records. vmap would take it apart into twenty."""
    scores, labels, weight = given["input"], given["target"], given.get("weight")
    level = functorch.maybe_current_level() or 0
    is_mapped = [x is not None and _is_mapped(x, level) for x in (scores, labels, weight)]
    if is_mapped != [True, True, False] or not labels.ndim or len(scores) != len(labels):
        return widened(loss(**given)).sum()
    with internals.outside_the_transform():
        scores, labels = records_first(scores), records_first(labels)
        each = loss(**given | {"input": scores.flatten(0, 1), "target": labels.flatten(0, 1)})
        return internals.batched(widened(each).reshape(len(labels), -1).sum(1), 0, level)


def _is_mapped(tensor: Tensor, level: int) -> bool:
    return functorch.is_batchedtensor(tensor) and functorch.maybe_get_level(tensor) == level


def records_first(mapped: Tensor) -> Tensor:
    """All the records' values of a tensor of vmap's. Call it with vmap set aside."""
    values, dim = functorch.get_unwrapped(mapped), functorch.maybe_get_bdim(mapped)
    return values.movedim(dim, 0) if dim else values

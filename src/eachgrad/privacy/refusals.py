"""What the checks say when they refuse: the place, the reason and the remedy."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from eachgrad import internals
from eachgrad.errors import SamplesInteract
from eachgrad.privacy.flow.places import Place, quoted

_UNBOUNDED = "so clipping cannot bound what one record does"
_OWN_TOTALS = (
    "Compute it for each record by itself. A mean over a mask or over tokens must divide each "
    'record by its own count: use reduction="none", as in (each * mask).sum(1) / mask.sum(1).'
)
UNSTEADY_DRAWS = (
    " The code also draws from NumPy or random, in an order that follows the batch. If that is the "
    "only cause, draw from torch, or in the dataset."
)


class Unrepeatable(SamplesInteract):
    """The user's code failed on the records of a trial."""


class ThroughPython(SamplesInteract):
    """Found with extreme values, which may have stuck, so no further trial can be trusted."""


def is_verdict(error: Exception) -> bool:
    return isinstance(error, SamplesInteract) and not isinstance(error, Unrepeatable)


def _layer(model: nn.Module, place: Place) -> tuple[str, nn.Module] | None:
    return next((pair for pair in model.named_modules() if id(pair[1]) == place.layer), None)


def _located(model: nn.Module, place: Place) -> str:
    if (found := _layer(model, place)) is None:
        return str(place)
    path, layer = found
    name = f"layer {path}" if path else "the model's own forward method"
    return f"{name} ({type(layer).__name__}), in {place}"


def definition(function: Callable[..., Any]) -> str:
    """Its name, with its file and line where it has them."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__qualname__", type(function).__name__)
    return name if code is None else f"{name}, at {quoted((code.co_filename, code.co_firstlineno))}"


def _moved(moves: Sequence[Place]) -> str:
    return f" Rows change places in {moves[0]}." if moves else ""


def mixing(model: nn.Module, place: Place | None, moves: Sequence[Place] = ()) -> SamplesInteract:
    if place is None:
        return SamplesInteract(
            f"Several losses belong to one record, or to another batch, {_UNBOUNDED}. Return one "
            "loss for each record of this batch."
        )
    found = _layer(model, place)
    remedy = _stock_remedy(found[1]) if found else None
    return SamplesInteract(
        f"A record's gradient depends on other records, {_UNBOUNDED}. "
        f"Records meet in {_located(model, place)}.{_moved(moves)} {remedy or _OWN_TOTALS}"
    )


def rows_out_of_order(moves: Sequence[Place]) -> SamplesInteract:
    return SamplesInteract(
        f"The rows have changed places, so one person's losses would be taken for another's, and "
        f"clipping cannot bound what one person does.{_moved(moves)} With user_ids, collate_fn "
        "must keep the order of the rows, and batch_losses must return them in that order."
    )


def mixing_in_graph(operation: str) -> SamplesInteract:
    return SamplesInteract(
        f"The autograd graph mixes records in {operation}, {_UNBOUNDED}. Make that operation treat "
        "each record alone."
    )


def mixing_in_python(model: nn.Module, source: Place, exit: Place) -> ThroughPython:
    leaves = "" if source == exit else f" The result leaves the tensors in {exit}."
    return ThroughPython(
        f"A record's gradient depends on other records through Python, {_UNBOUNDED}. Records meet "
        f"in {_located(model, source)}.{leaves} Compute that value, or take that branch, for each "
        "record by itself."
    )


def mixing_in_collation(collate_fn: Callable[..., Any], place: Place | None) -> SamplesInteract:
    seen = f" Values leave the tensors in {place}." if place else ""
    return SamplesInteract(
        f"A record's rows change with the other records' values in collate_fn "
        f"({definition(collate_fn)}), {_UNBOUNDED}.{seen} Let it only stack, pad, sort and "
        "transform each record by itself."
    )


def dependence_on_size(model: nn.Module, place: Place | None, code: str) -> SamplesInteract:
    seen = f"A number that follows the batch enters in {_located(model, place)}. " if place else ""
    return SamplesInteract(
        f"A record's gradient changes with the size of its batch or its place in it, {_UNBOUNDED}. "
        f"{seen}Look in {code}. Use constants in place of len(batch), and treat every row alike."
    )


def dependence_on_padding(collate_fn: Callable[..., Any], aside: str) -> SamplesInteract:
    return SamplesInteract(
        f"A record's gradient changes with the length of the others in its batch, {_UNBOUNDED}. "
        f"The cause is unmasked padding, or cropping, from collate_fn ({definition(collate_fn)}). "
        "Mask the padding in attention, means and the loss; read a sequence's own last position; "
        "give left padding position ids; or pad every record to one fixed length." + aside
    )


def dependence_on_batch(
    model: nn.Module, place: Place | None, code: str, aside: str
) -> SamplesInteract:
    seen = f"Start from {_located(model, place)}." if place else f"Look in {code}."
    return SamplesInteract(
        f"A record's gradient changes with the rest of its batch, {_UNBOUNDED}. {seen} Statistics "
        "of the batch, unmasked padding and a capacity that records share all do this." + aside
    )


def not_repeatable() -> ThroughPython:
    return ThroughPython(
        "The same batch gave another result when it ran again, so the code keeps state between "
        "batches, or draws from a generator of its own, and cannot be checked. Keep no state, and "
        "draw from torch, or in the dataset."
    )


def state_leak(model: nn.Module, name: str, place: Place | None = None) -> SamplesInteract:
    layer = dict(model.named_modules())[name.rpartition(".")[0]]
    seen = f" Records meet in {place}." if place else ""
    return SamplesInteract(
        f"The code changes {name} ({type(layer).__name__}) with the data. No noise covers "
        f"that, so the model would reveal its records. {remedy_for(layer)}{seen}"
    )


def stores_or_mixes(layer: nn.Module) -> bool:
    """Whether this is a stock layer that, in its present mode, breaks the guarantee."""
    if isinstance(layer, internals.BatchNormBase):
        return layer.training or layer.running_mean is None
    if isinstance(layer, internals.InstanceNormBase):
        return layer.training and layer.track_running_stats
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None


def remedy_for(layer: nn.Module) -> str:
    usual = "Make it treat each record alone and store nothing, or put it in eval mode."
    return _stock_remedy(layer) or usual


def _stock_remedy(layer: nn.Module) -> str | None:
    if not stores_or_mixes(layer):
        return None
    if isinstance(layer, internals.BatchNormBase):
        return (
            "Swap it for GroupNorm with eachgrad.privacy.replace_batch_norm(model), or put it in "
            "eval mode with running statistics from public data."
        )
    if isinstance(layer, internals.InstanceNormBase):
        return "Build it with track_running_stats=False."
    return "Build it without max_norm."


def sent_to_other_ranks(place: Place | str) -> SamplesInteract:
    return SamplesInteract(
        f"Values go to other ranks in {place}, so that one rank's records could change another's "
        "gradients. Compute each rank's loss from its own records, and gather values for logging "
        "only after the backward pass. Any sharded module that it calls must be part of the model."
    )

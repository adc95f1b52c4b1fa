"""Opacus's arguments for clipping, as a ``Clipper``."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.privacy import optimizers
from eachgrad.privacy.mechanism import Adaptation, Clipper

ADAPTIVE = {  # The keywords of Opacus's AdaClipDPOptimizer.
    "target_unclipped_quantile": "quantile",
    "clipbound_learning_rate": "rate",
    "unclipped_num_std": "deviation",
    "min_clipbound": "least",
    "max_clipbound": "most",
}


def clipper_for(
    module: nn.Module,
    optimizer: Optimizer,
    clipping: str,
    max_grad_norm: float | Sequence[float],
    adaptive: Mapping[str, Any],
) -> Clipper:
    trained = optimizers.trained_parameters(module, optimizer)
    if clipping == "adaptive":
        bound = arguments.positive("max_grad_norm", max_grad_norm)
        return Clipper("adaptive", bound, adaptation=_adaptation(adaptive))
    if adaptive:
        raise InvalidArgument(f'{", ".join(adaptive)} needs clipping="adaptive". Pass both.')
    if clipping == "flat":
        return Clipper.create("flat", arguments.positive("max_grad_norm", max_grad_norm))
    if not isinstance(max_grad_norm, Sequence) or len(max_grad_norm) != len(trained):
        raise InvalidArgument(
            f"Per-layer clipping needs a list of {len(trained)} bounds as max_grad_norm, one for "
            "each trainable parameter, in the optimiser's order."
        )
    names = {id(parameter): name for name, parameter in trained.items()}
    order = [names[id(p)] for p in optimizers.parameters_of(optimizer) if id(p) in names]
    bounds = [arguments.positive("max_grad_norm", bound) for bound in max_grad_norm]
    return Clipper.create("per_layer", dict(zip(order, bounds, strict=True)))


def _adaptation(given: Mapping[str, Any]) -> Adaptation:
    fields = {ADAPTIVE[name]: arguments.not_negative(name, x) for name, x in given.items()}
    usual = Adaptation()
    quantile = fields.get("quantile", usual.quantile)
    arguments.number("target_unclipped_quantile", quantile, "from 0 to 1", lambda x: x <= 1)
    fields["least"] = max(fields.get("least", 0), usual.least)
    fields["most"] = min(fields.get("most", usual.most), usual.most)
    if fields["most"] <= fields["least"]:
        raise InvalidArgument(
            f"max_clipbound must be above min_clipbound, within {usual.least:g} to {usual.most:g}."
        )
    return Adaptation(**fields)

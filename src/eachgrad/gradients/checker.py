"""``check``: the engine against plain autograd, on the user's own model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.forms.base import flat
from eachgrad.gradients import arguments
from eachgrad.gradients.api import per_sample
from eachgrad.gradients.arguments import Parameters
from eachgrad.gradients.explanation import explain
from eachgrad.graph import nodes
from eachgrad.graph.walk import Graph
from eachgrad.precision import widened

# Rounding in a large gradient shows up in one that is truly zero, as a bias before a norm is.
_SHARE_OF_WHOLE_NORM = 0.01
_FLOAT16_SCALES = [2.0**power for power in range(64, -65, -4)]


def check(losses: Tensor, model: Parameters, *, tolerance: float | None = None) -> float:
    """Compare ``per_sample`` with one plain backward pass per loss; return the largest error.

    Run it on a small batch after registering a rule, in float64 if you can. It tests the gradients,
    their norms and a weighted sum, holds N × P values, and keeps the graph. Errors are relative to
    the norm of the same sample's gradient for that parameter.

    Args:
        losses: one loss per sample, of shape [N], with its autograd graph.
        model: a module, or a ``{name: tensor}`` mapping.
        tolerance: by default, the square root of the precision of the parameter's dtype.

    Raises:
        EachgradError: naming the first parameter that is off by more than the tolerance.

    >>> model = torch.nn.Linear(3, 1).double()
    >>> check(model(torch.randn(4, 3).double())[:, 0], model) < 1e-12
    True
    """
    grads = per_sample(losses, model, retain_graph=True)
    if len(losses) == 0:
        return 0.0
    parameters = arguments.trainable_parameters(model)
    weights = torch.linspace(1, 2, len(losses), device=losses.device)
    stacks, sums = (
        {name: _whole(value) for name, value in found.items()}
        for found in (grads.stack(), grads.sum(weights))
    )
    norms = grads.norms(by_parameter=True)
    tensors = list(parameters.values())
    graph = Graph(nodes.edge_of(losses), list(map(nodes.edge_of, tensors)))
    scales = _FLOAT16_SCALES if graph.has_float16 else [1.0]
    rows = [_plain_gradients(loss, tensors, scales) for loss in _whole(losses)]
    expected = {
        name: flat(torch.stack(column).to(stacks[name].dtype))
        for name, column in zip(parameters, zip(*rows, strict=True), strict=True)
    }
    whole = torch.stack([value.norm(dim=1).to(losses.device) for value in expected.values()])
    floor = _SHARE_OF_WHOLE_NORM * whole.norm(dim=0)
    worst = 0.0
    for name, truth in expected.items():
        scale = truth.norm(dim=1).maximum(floor.to(truth)).clamp(min=torch.finfo(truth.dtype).tiny)
        errors = [
            (flat(stacks[name]) - truth).norm(dim=1) / scale,
            (norms[name] - truth.norm(dim=1)).abs() / scale,
            (sums[name].flatten() - weights.to(truth) @ truth).norm()[None] / scale.sum(),
        ]
        error = float(torch.cat(errors).max())
        allowed = torch.finfo(parameters[name].dtype).eps ** 0.5 if tolerance is None else tolerance
        if not error <= allowed:
            uses = ", ".join(dict.fromkeys(explain(losses, model).parameters[name].uses))
            raise EachgradError(
                f"The per-sample gradients of '{name}' are off by {error:.1e}, where {allowed:.1e} "
                f"is allowed. Check the rule for {uses}, the sample_dims of the operations above "
                "it, and that the batch is free of NaN."
            )
        worst = max(worst, error)
    return worst


def _plain_gradients(loss: Tensor, tensors: list[Tensor], scales: Sequence[float]) -> list[Tensor]:
    """With the largest loss scale that overflows nowhere."""
    for scale in scales:
        scaled = widened(loss) * scale
        found = torch.autograd.grad(scaled, tensors, retain_graph=True, materialize_grads=True)
        grads = [widened(_whole(grad).to_dense()) / scale for grad in found]
        if all(grad.isfinite().all() for grad in grads):
            break
    return grads


def _whole(tensor: Tensor) -> Tensor:
    """A sharded model gives DTensors."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

"""``per_sample`` and ``clipped_sum``."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from eachgrad.errors import SamplesInteract
from eachgrad.gradients import arguments
from eachgrad.gradients.arguments import Parameters
from eachgrad.gradients.backward import Pass
from eachgrad.gradients.plan import Plan
from eachgrad.gradients.result import PerSampleGradients, exact_arithmetic, last_sum, source_of
from eachgrad.graph import nodes
from eachgrad.graph.walk import first_collective

Topology = Callable[..., Pass]
"""How a graph lies across processes: it plans and runs the pass for losses and parameters."""


def one_process(losses: Tensor, parameters: Mapping[str, Tensor], **options: bool) -> Pass:
    with exact_arithmetic(losses.device):
        plan = Plan(losses, parameters)
    return Pass(plan, torch.ones_like(losses), **options)


def run_pass(
    losses: Tensor, model: Parameters, topology: Topology | None = None, **options: bool
) -> Pass:
    """Without a ``topology``, the graph's own collectives say which it needs."""
    arguments.check_losses(losses)
    parameters = arguments.trainable_parameters(model)
    if topology is None:
        collective = first_collective(nodes.edge_of(losses)[0])
        topology = one_process if collective is None else collective.topology()
    return topology(losses, parameters, **options)


def per_sample(losses: Tensor, model: Parameters, retain_graph: bool = False) -> PerSampleGradients:
    """Return the gradient of each of ``losses`` by each trainable parameter, in one backward pass.

    Nothing is written to ``.grad``. A trainable parameter that the losses do not reach gets zeros.

    Args:
        losses: one loss per sample, of shape [N], with its autograd graph.
        model: a module, or a ``{name: tensor}`` mapping.
        retain_graph: keep the graph for another backward pass.

    >>> model = torch.nn.Linear(2, 1)
    >>> grads = per_sample(model(torch.tensor([[3.0, 4.0], [1.0, 0.0]]))[:, 0], model)
    >>> grads.stack()["weight"].flatten(1)
    tensor([[3., 4.],
            [1., 0.]])
    """
    return run_pass(losses, model, retain_graph=retain_graph, compact=True).gradients()


class ClippedSum(NamedTuple):
    """The result of ``clipped_sum``."""

    grads: dict[str, Tensor]
    """``{name: Σ min(1, max_norm / norms[n]) g[n]}``, not divided by N."""
    norms: Tensor
    """Each sample's norm before clipping, of shape [N]."""


def clipped_sum(
    losses: Tensor,
    model: Parameters,
    max_norm: float,
    *,
    keep: Mapping[str, Tensor] | None = None,
    retain_graph: bool = False,
) -> ClippedSum:
    """Scale each sample's gradient down to a norm of at most ``max_norm``, and add them up.

    ``keep`` masks the gradients before their norms are taken. A sample whose norm is NaN or inf
    contributes zero. The bound limits a record's influence only if samples do not interact. This
    raises ``SamplesInteract`` where the graph shows that they do, as in training-mode BatchNorm.
    It does not look for other mixing; ``PrivateTrainer`` does.

    >>> w = torch.zeros(2, requires_grad=True)
    >>> clipped_sum(torch.tensor([[3.0, 4.0], [0.5, 0.0]]) @ w, {"w": w}, max_norm=1.0)
    ClippedSum(grads={'w': tensor([1.1000, 0.8000])}, norms=tensor([5.0000, 0.5000]))
    """
    bound = arguments.check_bound(max_norm)
    if keep is not None:  # Before the pass, so that a bad mask does not cost the graph.
        arguments.check_masks(keep, arguments.trainable_parameters(model))
    grads = per_sample(losses, model, retain_graph)
    if (interaction := source_of(grads).interaction) is not None:
        raise SamplesInteract(
            f"{interaction} uses statistics of the whole batch, so one sample changes the "
            "others' gradients, and clipping bounds nothing. Put the layer in eval mode, or use "
            "GroupNorm, as eachgrad.privacy.replace_batch_norm does."
        )
    grads = grads if keep is None else grads.masked(keep)
    norms = grads.norms()
    return ClippedSum(last_sum(grads, clipping_weights(norms, bound)), norms)


def clipping_weights(norms: Tensor, bound: float) -> Tensor:
    """``min(1, bound / norms)``, and zero where a norm is NaN or inf."""
    return (bound / norms).clamp(max=1).nan_to_num(0)

"""Backward passes that will be differentiated in their turn."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from eachgrad.curvature.functions import hidden_from_autograd
from eachgrad.curvature.pullback import pulled_back
from eachgrad.errors import EachgradError
from eachgrad.graph import nodes
from eachgrad.graph.nodes import Edge, Grads, Node
from eachgrad.graph.walk import Graph


class NoSecondDerivative(EachgradError):
    """An operation's backward function cannot be differentiated."""


def _is_fused_attention(node: Node) -> bool:
    return nodes.operation(node).startswith("ScaledDotProduct")


def _is_compiled(node: Node) -> bool:
    return nodes.name(node) == "CompiledFunctionBackward"


def _refusal(node: Node, reason: str = "") -> NoSecondDerivative:
    if _is_fused_attention(node):
        remedy = "Run the forward pass under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    elif nodes.operation(node) == "EmbeddingBag":
        remedy = "Use nn.Embedding followed by a sum or a mean, or freeze the table"
    elif reason:
        reason = f": its backward {reason}"
        remedy = (
            "Save only inputs, outputs and bool masks, and compute the gradients from them with "
            "differentiable operations"
        )
    else:
        remedy = "Run the model without torch.compile"
    return NoSecondDerivative(
        f"{nodes.name(node)} has no second derivative in PyTorch{reason}. {remedy}; or use "
        "eachgrad.ggn, which needs none."
    )


def check_twice_differentiable(graph: Graph, *, linear: bool = False) -> None:
    """Refuse the operations that are known to fail, before any work.

    With ``linear``, the gradients will be differentiated by the cotangent, and by nothing else.
    """
    for node in graph.order:
        is_bag = nodes.operation(node) == "EmbeddingBag"
        if is_bag or _is_compiled(node) or (_is_fused_attention(node) and not linear):
            raise _refusal(node)


def recorded_backward(
    graph: Graph, cotangent: Tensor, targets: Sequence[Edge], *, linear: bool = False
) -> list[Tensor]:
    """The gradients at ``targets``, with their graph. ``cotangent`` must require a gradient."""
    check_twice_differentiable(graph, linear=linear)
    with mending([graph], linear=linear):
        return pulled_back([graph.root], [cotangent], targets, create_graph=True)


@contextmanager
def mending(graphs: Iterable[Graph], *, linear: bool = False) -> Iterator[None]:
    """In this block, passes put right or refuse the second derivatives that PyTorch gets wrong."""
    slots: dict[Node, set[int]] = defaultdict(set)
    for graph in graphs:
        for node in graph.order:
            slots[node].update(graph.inputs[node])
    with ExitStack() as hooks:
        for node, used in slots.items():
            if nodes.operation(node) == "WeightNormInterface":
                hooks.enter_context(node.register_hook(partial(_unfused_weight_norm, node)))
            elif _is_fused_attention(node) and linear:
                hooks.enter_context(node.register_hook(partial(_unfused_attention, node)))
            elif nodes.is_custom(node) and used and not _is_compiled(node):
                reason = hidden_from_autograd(node, used, linear=linear)
                if reason is not None:
                    raise _refusal(node, reason)
        yield


def _unfused_weight_norm(node: Node, results: Grads, grads: Grads) -> Grads:
    """PyTorch's own backward takes the saved norms for constants, so its derivative is wrong."""
    if (grad := grads[0]) is None:
        return results
    v, g = (nodes.Saved().read(node, name, attached=True) for name in ("v", "g"))
    norms = v.square().sum_to_size(g.shape).sqrt()
    along = (grad * v).sum_to_size(g.shape) / norms
    mended = (g / norms * (grad - v * along / norms), along)
    return tuple(None if old is None else new for old, new in zip(results, mended, strict=True))


def _unfused_attention(node: Node, results: Grads, grads: Grads) -> Grads:
    read = partial(nodes.Saved().read, node)
    if grads[0] is None:
        return results
    if read("dropout_p") or any(result is not None for result in results[3:]):
        raise _refusal(node)
    inputs = [read(name).requires_grad_() for name in ("query", "key", "value")]
    mask = next((read(n) for n in ("attn_mask", "attn_bias") if nodes.saves(node, n)), None)
    output, _ = torch.ops.aten._scaled_dot_product_attention_math(
        *inputs, mask, 0.0, read("is_causal"), scale=read("scale"), enable_gqa=True
    )
    unfused = torch.autograd.grad(output, inputs, grads[0], create_graph=True)
    pairs = list(zip(results, unfused, strict=False))
    # Each fused kernel has its own conventions for masks, so see that these are the same.
    errors, sizes = zip(
        *(((a - b).norm(), a.norm()) for a, b in pairs if a is not None), strict=True
    )
    if sum(errors) > torch.finfo(output.dtype).eps ** 0.5 * sum(sizes):
        raise _refusal(node)
    return (*(None if old is None else new for old, new in pairs), *results[3:])


def differentiated(
    grads: Sequence[Tensor],
    directions: Sequence[Tensor],
    targets: Sequence[Edge],
    *,
    batched: bool = False,
) -> list[Tensor]:
    """The gradient of ``Σ ⟨grads[k], directions[k]⟩``, for the results of ``recorded_backward``."""
    live = [k for k, grad in enumerate(grads) if grad.requires_grad]
    sources = [nodes.edge_of(grads[k]) for k in live]
    with _explaining_missing_derivatives():
        results = pulled_back(sources, [directions[k] for k in live], targets, batched=batched)
    if batched and not live:
        return [result.expand(len(directions[0]), *result.shape) for result in results]
    return results


@contextmanager
def _explaining_missing_derivatives() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "derivative for" not in str(error) or "not implemented" not in str(error):
            raise
        raise NoSecondDerivative(
            f"An operation of the model has no second derivative in PyTorch: {error} Write it "
            "with other operations; or use eachgrad.ggn, which needs none."
        ) from error

"""From a criterion to the square root of its Hessian: by formula if it is known, or by autograd."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import prod
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from eachgrad import internals
from eachgrad.curvature.double_backward import differentiated, recorded_backward
from eachgrad.curvature.memory import check_room
from eachgrad.curvature.roots import Blocks, Pointwise, Root, Softmax, blocked, unblocked
from eachgrad.curvature.trials import keeps_apart, noise
from eachgrad.errors import InvalidArgument, SamplesInteract
from eachgrad.graph import nodes
from eachgrad.graph.walk import Graph
from eachgrad.precision import widened

Criterion: TypeAlias = Callable[[Tensor, Any], Tensor]
Options: TypeAlias = Mapping[str, Any]

_SHRINK = 16
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    nn.CrossEntropyLoss.forward: F.cross_entropy,
    nn.MSELoss.forward: F.mse_loss,
    nn.BCEWithLogitsLoss.forward: F.binary_cross_entropy_with_logits,
    # These have no formula here, but would broadcast wrong targets with no more than a warning.
    nn.L1Loss.forward: F.l1_loss,
    nn.SmoothL1Loss.forward: F.smooth_l1_loss,
    nn.HuberLoss.forward: F.huber_loss,
    nn.PoissonNLLLoss.forward: F.poisson_nll_loss,
}


def loss_root(outputs: Tensor, targets: Any, criterion: Criterion, scale: Tensor | None) -> Root:
    """For ``(scale * criterion(outputs, targets)).sum()``. Call it with autocast off."""
    if not callable(criterion):
        raise InvalidArgument(
            f"criterion is a {type(criterion).__name__}. Pass a loss such as "
            "nn.CrossEntropyLoss(), or a function of the outputs and the targets."
        )
    if isinstance(criterion, type):
        raise InvalidArgument(f"criterion is a class. Pass an instance: {criterion.__name__}().")
    outputs = widened(outputs.detach())
    function, options = _recognised(criterion)
    if function is not None:
        _check_targets(outputs, targets, function)
    if function not in _FORMULAS or _hooks_change_the_loss(criterion, outputs, targets):
        return _by_autograd(outputs, targets, criterion, scale)
    if options.get("reduction", "mean") not in ("mean", "sum", "none"):
        raise InvalidArgument(
            f"The criterion's reduction is {options['reduction']!r}. Use 'mean', 'sum' or 'none'."
        )
    factor = outputs.new_ones(()) if scale is None else scale.to(outputs)
    return _FORMULAS[function](outputs, targets.detach().to(outputs.device), options, factor)


def _recognised(criterion: Any) -> tuple[Callable[..., Tensor] | None, Options]:
    """The torch function that the criterion calls, and its keyword arguments."""
    if isinstance(criterion, nn.Module) and type(criterion).__call__ is nn.Module.__call__:
        criterion = criterion.forward
    function, options = criterion, {}
    if isinstance(criterion, partial) and not criterion.args:
        function, options = criterion.func, criterion.keywords
    elif (method := getattr(criterion, "__func__", None)) in _FUNCTIONS:
        function, module = _FUNCTIONS[method], criterion.__self__
        names = _parameters(function)
        options = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not any(function is known for known in _FUNCTIONS.values()):
        return None, {}
    usual = _parameters(function) - {"size_average", "reduce"}
    if not usual >= options.keys() or (function is F.mse_loss and "weight" in options):
        return None, {}
    return function, options


@cache
def _parameters(function: Callable[..., Tensor]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _hooks_change_the_loss(criterion: Criterion, outputs: Tensor, targets: Tensor) -> bool:
    if not isinstance(criterion, nn.Module):
        return False
    hooked = bool(internals.forward_hooks(criterion) or internals.forward_pre_hooks(criterion))
    return hooked and not torch.equal(
        criterion(outputs, targets), criterion.forward(outputs, targets)
    )


def _mismatch(outputs: Tensor, targets: Any, remedy: str) -> NoReturn:
    found = f"are a {type(targets).__name__}"
    if isinstance(targets, Tensor):
        found = f"have shape {list(targets.shape)} and dtype {targets.dtype}"
    raise InvalidArgument(
        f"The targets do not match the outputs: they {found}, and the outputs have shape "
        f"{list(outputs.shape)}. {remedy}"
    )


def _check_targets(outputs: Tensor, targets: Any, function: Callable[..., Tensor]) -> None:
    if not isinstance(targets, Tensor):
        _mismatch(outputs, targets, "Give a tensor.")
    if function is not F.cross_entropy:
        if targets.shape != outputs.shape:
            _mismatch(outputs, targets, "Give targets of the outputs' shape.")
        return
    if outputs.dim() < 2:
        _mismatch(outputs, targets, "Cross-entropy needs outputs of shape [N, classes, ...].")
    labels = (len(outputs), *outputs.shape[2:])
    wanted = outputs.shape if targets.is_floating_point() else labels
    if targets.shape != wanted or targets.dtype == torch.bool:
        remedy = (
            f"Give integer labels of shape {list(labels)}, or probabilities of the outputs' shape. "
            "Classes lie on dimension 1, so pass token logits as outputs.movedim(-1, 1)."
        )
        _mismatch(outputs, targets, remedy)


def _not_convex(evidence: str) -> InvalidArgument:
    return InvalidArgument(
        f"The loss is not convex in the outputs: {evidence}. Its Gauss-Newton matrix would have no "
        "square root. Move the non-linear part into the model, or use eachgrad.hessian."
    )


def _checked(weights: Tensor) -> Tensor:
    if (weights < 0).any():
        raise _not_convex("a weight, a target or a factor of the loss makes a term negative")
    return weights


def _divisor(options: Options, terms: int | Tensor) -> int | Tensor:
    return terms if options.get("reduction", "mean") == "mean" else 1


def _option(options: Options, name: str, outputs: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor of weights, broadcast to ``shape``."""
    weights: Tensor | None = options.get(name)
    try:
        return (outputs.new_ones(()) if weights is None else weights.to(outputs)).expand(shape)
    except RuntimeError as error:
        raise InvalidArgument(
            f"The criterion's {name} does not fit outputs of shape {list(outputs.shape)}. Give one "
            f"that broadcasts to {list(shape)}."
        ) from error


def _cross_entropy(outputs: Tensor, targets: Tensor, options: Options, scale: Tensor) -> Root:
    """Each position's loss is ``−Σ t[c] log p[c]``, whose Hessian is ``Σ t`` times softmax's."""
    classes, smoothing = outputs.shape[1], options.get("label_smoothing", 0.0)
    by_class = _option(options, "weight", outputs, (classes,))
    terms: int | Tensor
    if targets.is_floating_point():
        own = (targets.to(outputs).movedim(1, -1) * by_class).sum(-1)
        counted, terms = torch.ones_like(own), own.numel()
    else:
        counted = targets.long() != options.get("ignore_index", -100)
        labels = targets.long() * counted
        if ((labels < 0) | (labels >= classes)).any():
            remedy = f"Every label must lie between 0 and {classes - 1}, or be ignore_index."
            _mismatch(outputs, targets, remedy)
        own = by_class[labels] * counted
        terms = own.sum()
    weights = ((1 - smoothing) * own + smoothing * by_class.mean() * counted) * scale
    weights = torch.where(weights == 0, 0, weights / _divisor(options, terms))
    return Softmax(outputs.softmax(1), _checked(weights)[:, None])


def _squared_error(outputs: Tensor, targets: Tensor, options: Options, scale: Tensor) -> Root:
    weights = 2 * scale / _divisor(options, outputs.numel())
    return Pointwise(_checked(weights).expand(outputs.shape))


def _binary_cross_entropy(
    outputs: Tensor, targets: Tensor, options: Options, scale: Tensor
) -> Root:
    each, positive = (_option(options, n, outputs, outputs.shape) for n in ("weight", "pos_weight"))
    weights = each * (1 + (positive - 1) * targets.to(outputs)) * scale
    weights = _checked(weights) / _divisor(options, outputs.numel())
    return Pointwise(weights * outputs.sigmoid() * (-outputs).sigmoid())


_FORMULAS: dict[Any, Callable[[Tensor, Tensor, Options, Tensor], Root]] = {
    F.cross_entropy: _cross_entropy,
    F.mse_loss: _squared_error,
    F.binary_cross_entropy_with_logits: _binary_cross_entropy,
}


def _hessian_product(
    outputs: Tensor, targets: Any, criterion: Criterion, scale: Tensor | None
) -> Callable[[Tensor], Tensor]:
    leaf = outputs.clone().requires_grad_()
    with torch.enable_grad():
        try:
            loss = criterion(leaf.clone(), targets)
        except (RuntimeError, ValueError, IndexError) as error:
            _mismatch(outputs, targets, f"The criterion says: {error}")
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise InvalidArgument(
            "The criterion did not return a tensor that depends on the outputs. Compute the loss "
            "from its first argument, with torch's operations."
        )
    edges = [nodes.edge_of(leaf)]
    weights = torch.ones_like(loss) if scale is None else scale.detach().to(loss).clone()
    grads = recorded_backward(Graph(nodes.edge_of(loss), edges), weights.requires_grad_(), edges)
    return lambda vector: differentiated(grads, [vector], edges)[0]


def _by_autograd(outputs: Tensor, targets: Any, criterion: Criterion, scale: Tensor | None) -> Root:
    """Find the smallest blocks that hold the Hessian, and take their eigenvectors."""
    product = _hessian_product(outputs, targets, criterion, scale)
    dims, shape = _linked_dims(product, outputs), outputs.shape
    size = prod(shape[dim] for dim in dims)
    # The blocks, their eigenvectors and the factors exist side by side.
    check_room(
        3 * outputs.numel() * size * outputs.itemsize,
        outputs.device,
        f"The criterion links {size:,} outputs of each sample, so its Hessian",
        "Use a smaller batch, or a loss that is a sum over positions.",
    )
    identity = torch.eye(size, dtype=outputs.dtype, device=outputs.device)
    units = identity.expand(*blocked(outputs, dims).shape, size).unbind(-1)
    blocks = torch.stack([blocked(product(unblocked(e, dims, shape)), dims) for e in units], -1)
    if not blocks.isfinite().all():
        raise InvalidArgument(
            "The criterion's Hessian is NaN or inf at these outputs. Remove the samples whose "
            "outputs are not finite, or keep them away from the loss's singular points."
        )
    if not blocks.any():
        warnings.warn(
            "The criterion is linear around these outputs, so the Gauss-Newton matrix is zero. "
            "For a classifier, pass the logits and cross-entropy, not log-probabilities and NLL.",
            stacklevel=4,
        )
    values, vectors = torch.linalg.eigh(blocks)
    eps, lowest = torch.finfo(blocks.dtype).eps, values.min()
    if lowest < -(eps**0.5) * values.max():
        # Where softmax is confident, its Hessian is what rounding leaves of terms that cancel.
        # Nearer to zero they do not cancel, and show their size.
        nearer = _hessian_product(outputs / _SHRINK, targets, criterion, scale)
        if lowest < -_SHRINK * size * eps * nearer(noise(outputs)).nan_to_num(0, 0, 0).abs().max():
            raise _not_convex(f"its Hessian has the eigenvalue {float(lowest):.3g}")
    factors = vectors * values.clamp(min=0).sqrt()[..., None, :]
    return Blocks(factors, dims, shape) if dims else Pointwise(factors.view(shape).square())


def _linked_dims(product: Callable[[Tensor], Tensor], outputs: Tensor) -> tuple[int, ...]:
    """The dimensions along which the Hessian has entries off its diagonal."""

    def links(dim: int) -> bool:
        indices = torch.arange(outputs.shape[dim], device=outputs.device)
        return not keeps_apart(product, indices.view(-1, *[1] * (outputs.dim() - dim - 1)), outputs)

    if links(0):
        raise SamplesInteract(
            "The criterion is not a sum of one loss per sample: its Hessian links the outputs of "
            "different samples. Check that the targets are not broadcast against the batch. For a "
            "loss over the whole batch, pass outputs[None], as one sample."
        )
    return tuple(filter(links, range(1, outputs.dim())))

"""Explicit Jacobians and Hessians, from nothing but ``torch.autograd.grad``."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gradients.battery import assert_close, joined


def jacobian(values, parameters):
    """[*values.shape, P], over the parameters' values end to end."""
    tensors, flat = list(parameters.values()), values.flatten()
    if not flat.requires_grad:
        return flat.new_zeros(*values.shape, sum(p.numel() for p in tensors))
    units = torch.eye(len(flat), dtype=flat.dtype)
    options = {"retain_graph": True, "allow_unused": True}
    try:
        grads = torch.autograd.grad(flat, tensors, units, is_grads_batched=True, **options)
    except RuntimeError:
        rows = [torch.autograd.grad(flat, tensors, unit, **options) for unit in units]
        grads = [None if c[0] is None else torch.stack(c) for c in zip(*rows, strict=True)]
    parts = [
        flat.new_zeros(len(flat), p.numel()) if grad is None else grad.reshape(len(flat), -1)
        for grad, p in zip(grads, tensors, strict=True)
    ]
    return torch.cat(parts, 1).view(*values.shape, -1)


def hessian(loss, parameters):
    tensors = list(parameters.values())
    grads = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
    return jacobian(torch.cat([grad.flatten() for grad in grads]), parameters)


class ExplicitGGN:
    """J, [N, outputs, P], and the criterion's Hessian by each sample's outputs."""

    def __init__(self, outputs, targets, criterion, parameters):
        count = len(outputs)
        self.jacobian = jacobian(outputs.reshape(count, -1), parameters)
        leaf = outputs.detach().contiguous().requires_grad_()
        whole = hessian(criterion(leaf, targets).sum(), {"outputs": leaf})
        width = len(whole) // count
        blocks = whole.view(count, width, count, width).diagonal(dim1=0, dim2=2).movedim(-1, 0)
        self.curved = blocks @ self.jacobian
        sizes = [p.numel() for p in parameters.values()]
        self.places = dict(zip(parameters, torch.arange(sum(sizes)).split(sizes), strict=True))

    def diagonals(self):
        return (self.jacobian * self.curved).sum(1)

    def times(self, v):
        return self.jacobian.flatten(0, 1).T @ (self.curved.flatten(0, 1) @ v)

    def block(self, name=None):
        places = slice(None) if name is None else self.places[name]
        return self.jacobian.flatten(0, 1)[:, places].T @ self.curved.flatten(0, 1)[:, places]


def assert_ggn_exact(curvature, truth, tolerance=1e-9):
    diagonals = truth.diagonals()
    assert_close(joined(curvature.diagonal()), diagonals.sum(0), tolerance, "diagonal")
    assert_close(joined(curvature.diagonal(per_sample=True), 1), diagonals, tolerance, "diagonals")
    v = torch.randn(diagonals.shape[1], dtype=torch.float64)
    assert_close(curvature.matvec(v), truth.times(v), tolerance, "matvec")
    root = joined(curvature.sqrt(), 2)
    assert_close(root.square().sum(0), diagonals, tolerance, "root's diagonals")
    assert_close(root.flatten(0, 1).T @ (root.flatten(0, 1) @ v), truth.times(v), tolerance, "root")


def unfused():
    return sdpa_kernel(SDPBackend.MATH)


def problem(case):
    """The arguments of ``ggn``."""
    return case.model(*case.inputs), case.targets, case.losses, case.model


def few_logits(case):
    """Three random mixtures of a sample's outputs, so that a wide model takes few passes."""
    outputs = case.model(*case.inputs).flatten(1)
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(outputs.shape[1], 3, generator=generator) / outputs.shape[1] ** 0.5
    return outputs @ mixing.to(outputs), torch.arange(len(outputs)) % 3, torch.nn.CrossEntropyLoss()

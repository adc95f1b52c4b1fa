"""Every quantity, worked out from dense per-sample gradients and compared with the engine's."""

import copy
from dataclasses import replace

import torch

import eachgrad as eg
from tests.zoo import oracle, trainable


def losses_of(case):
    return case.losses(case.model(*case.inputs), case.targets)


def in_dtype(case, dtype):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    model = copy.deepcopy(case.model).to(dtype)
    inputs = tuple(map(cast, case.inputs))
    return replace(case, model=model, inputs=inputs, targets=cast(case.targets))


def first_samples(case, count):
    return replace(case, inputs=tuple(x[:count] for x in case.inputs), targets=case.targets[:count])


def one_pass_per_loss(losses, parameters):
    """The oracle for samples that cannot be run alone."""
    tensors = list(parameters.values())
    rows = [
        torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True)
        for loss in losses
    ]
    columns = zip(*rows, strict=True)
    return {name: torch.stack(column) for name, column in zip(parameters, columns, strict=True)}


def joined(by_name, leading=0):
    parts = [value.reshape(*value.shape[:leading], -1) for value in by_name.values()]
    return torch.cat(parts, dim=-1).double()


def assert_close(found, expected, tolerance, what=""):
    assert found.shape == expected.shape, what
    error = (found.double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max(), f"{what} is off by {error:.2e}"


def random_masks(expected):
    return {name: torch.rand(rows.shape[1:]) < 0.6 for name, rows in expected.items()}


def assert_quantities(grads, expected, tolerance=1e-9):
    expected = {name: value.double() for name, value in expected.items()}
    rows = joined(expected, 1)
    weights = torch.randn(len(rows), dtype=torch.float64)
    by_name = {name: torch.randn(len(rows), dtype=torch.float64) for name in expected}
    direction = {name: torch.randn(value.shape[1:]).double() for name, value in expected.items()}
    stack = grads.stack()
    assert {n: s.shape for n, s in stack.items()} == {n: s.shape for n, s in expected.items()}
    assert list(stack) == list(expected)
    each_norm = [value.reshape(len(rows), -1).norm(dim=1) for value in expected.values()]
    own_weights = {name: torch.tensordot(by_name[name], expected[name], 1) for name in expected}
    mean_square = rows.square().mean(0)
    comparisons = {
        "stack": (joined(stack, 1), rows),
        "norms": (grads.norms(), rows.norm(dim=1)),
        "norms by parameter": (joined(grads.norms(by_parameter=True)), torch.cat(each_norm)),
        "sum": (joined(grads.sum()), rows.sum(0)),
        "weighted sum": (joined(grads.sum(weights)), weights @ rows),
        "sum with weights by name": (joined(grads.sum(by_name)), joined(own_weights)),
        "squares": (joined(grads.sum_of_squares()), rows.square().sum(0)),
        "variance": (joined(grads.variance()) + mean_square, rows.var(0, False) + mean_square),
        "gram": (grads.gram(), rows @ rows.T),
        "dot": (grads.dot(direction), rows @ joined(direction)),
    }
    for what, (found, truth) in comparisons.items():
        assert_close(found, truth, tolerance, what)


def assert_exact(grads, expected, tolerance=1e-9):
    """Every quantity, masked and not."""
    assert_quantities(grads, expected, tolerance)
    keep = random_masks(expected)
    kept = {name: rows * keep[name] for name, rows in expected.items()}
    assert_quantities(grads.masked(keep), kept, tolerance)


def assert_case_exact(case):
    assert_exact(eg.per_sample(losses_of(case), case.model), oracle(case), case.tolerance)


def assert_losses_exact(losses, parameters, tolerance=1e-9):
    parameters = parameters if isinstance(parameters, dict) else trainable(parameters)
    expected = one_pass_per_loss(losses, parameters)
    assert_exact(eg.per_sample(losses, parameters), expected, tolerance)


def slow_parts(losses, model):
    """The nodes that were probed below, and the parameters that take the generic path."""
    found = eg.explain(losses, model)
    return [*found.probed, *(n for n, entry in found.parameters.items() if entry.form == "generic")]

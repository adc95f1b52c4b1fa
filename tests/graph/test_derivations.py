"""Each derivation and rule, with the samples laid along every dimension of the result in turn."""

import pytest
import torch

import eachgrad as eg
from eachgrad.graph import nodes
from eachgrad.graph.ownership import Ownership
from eachgrad.graph.probe import probe
from eachgrad.graph.walk import Graph
from tests.gradients.battery import assert_close, joined, one_pass_per_loss
from tests.graph.operations import DERIVED, PROBED, ROUTED

N = 3
OPERATIONS = DERIVED | ROUTED | PROBED


class Operands:
    """Makes each operand a parameter, or an activation that is scaled by one."""

    def __init__(self, are_parameters):
        self.are_parameters = are_parameters
        self.parameters = {}

    def __call__(self, *shape):
        values = 0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)
        parameter = values if self.are_parameters else torch.ones((), dtype=torch.float64)
        self.parameters[f"operand {len(self.parameters)}"] = parameter.requires_grad_()
        return parameter if self.are_parameters else values * parameter


def every_layout(result):
    """Losses whose samples take one dimension, in long runs and then index by index."""
    terms = result * torch.randn_like(result)
    for dim, length in enumerate(result.shape):
        if length % N == 0:
            yield terms.movedim(dim, 0).reshape(N, -1).sum(1)
        if length % N == 0 and length > N:
            yield terms.movedim(dim, -1).reshape(-1, N).sum(0)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("are_parameters", [False, True], ids=["activations", "parameters"])
def test_exact_in_every_layout(name, are_parameters):
    operands = Operands(are_parameters)
    result = OPERATIONS[name](operands)
    for losses in [*every_layout(result), result.sin().sum()[None]]:
        grads = eg.per_sample(losses, operands.parameters, retain_graph=True)
        rows = joined(one_pass_per_loss(losses, operands.parameters), 1)
        assert_close(joined(grads.stack(), 1), rows, 1e-9)
        assert_close(grads.norms(), rows.norm(dim=1), 1e-9)


@pytest.mark.parametrize("name", DERIVED | ROUTED)
def test_batch_first_is_derived_and_the_probe_agrees(name):
    operands = Operands(are_parameters=False)
    losses = next(every_layout(OPERATIONS[name](operands)))
    graph = Graph(nodes.edge_of(losses), [nodes.edge_of(p) for p in operands.parameters.values()])
    ownership = Ownership(losses, graph)
    assert ownership.probed_below == set()
    assert name in ROUTED or None not in probe(losses, graph, list(ownership.layouts)).values()
    edges = nodes.gradient_edges(list(ownership.layouts))
    for sample in range(N):
        grads = torch.autograd.grad(losses[sample], edges, retain_graph=True, allow_unused=True)
        for layout, grad in zip(ownership.layouts.values(), grads, strict=True):
            assert grad is None or torch.equal(layout.only(grad, sample), grad)

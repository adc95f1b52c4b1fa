"""The semi-private parts of autograd that the engine reads. A failure here means torch changed."""

import pytest
import torch

from eachgrad.graph import derive, nodes
from eachgrad.rules import registry

NODE_TYPES = torch._C._functions


@pytest.mark.parametrize(("name", "slot"), [k for k in registry._RULES if k[0] in dir(NODE_TYPES)])
def test_nodes_save_what_their_rules_read(name, slot):
    reads = [read for rule in registry._RULES[name, slot] for read in rule.reads]
    assert [
        read for read in reads if not hasattr(getattr(NODE_TYPES, name), f"_saved_{read}")
    ] == []


def test_rules_name_nodes_that_exist():
    names = {name for name, _ in registry._RULES if isinstance(name, str) and name[-1].isdigit()}
    assert names - set(dir(NODE_TYPES)) == set()


def test_derivations_cover_most_of_their_names():
    """Names are spelt out in bulk, as in every pooling kind at every rank; a rename loses many."""
    known = {nodes.without_overload(name) for name in dir(NODE_TYPES)}
    assert len(known & derive._DERIVATIONS.keys()) > 250


def test_edges_shapes_and_settings():
    x = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    node, output = nodes.edge_of(x.split([2, 4], dim=-1)[1])
    assert (nodes.operation(node), output, nodes.output_count(node)) == ("SplitWithSizes", 1, 2)
    meta = nodes.metadata((node, 1))
    assert (tuple(meta.shape), meta.dtype, meta.device) == ((2, 4), x.dtype, x.device)
    assert nodes.setting(node, "dim") == -1
    assert nodes.sequence_number(node) == nodes.next_sequence_number() - 1


def test_calling_a_node_undoes_broadcasting():
    x, y = torch.randn(2, 3), torch.randn(3, requires_grad=True)
    node = (x * y).grad_fn
    assert torch.equal(nodes.Saved().read(node, "self"), x)
    nothing, grad = nodes.call(node, [torch.ones(2, 3)])
    assert nothing is None
    assert torch.equal(grad, x.sum(0))

"""Hooks that look are left alone; hooks that change a gradient are refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eachgrad as eg
from eachgrad.graph import nodes
from tests.gradients.battery import assert_exact, one_pass_per_loss
from tests.zoo import trainable
from tests.zoo.cases import floats


def double_in_place(grad):
    grad.mul_(2)


PLACES = ["lowest", "branching", "middle", "losses", "derived weight", "transposed", "parameter"]
CHANGES = {
    "scale": lambda grad: grad * 2,
    "mix": lambda grad: grad - grad.mean(0),
    "in place": double_in_place,
}


@pytest.fixture
def model():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))).double()
    for _ in range(2):  # Earlier steps without hooks must not stop the engine from looking.
        eg.per_sample(forward(model)["losses"], model)
    return model


def forward(model):
    seen = {"parameter": model[0].weight, "lowest": model[0](floats(3))}
    seen["derived weight"], seen["transposed"] = model[1].weight.tanh(), model[2].weight.T
    seen["branching"] = seen["lowest"].tanh()
    seen["middle"] = F.linear(seen["branching"], seen["derived weight"]).sin()
    outputs = (seen["middle"] * seen["branching"]) @ seen["transposed"]
    seen["losses"] = outputs.square().sum(1)
    return seen


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_hook_that_changes_a_gradient_is_refused(model, place, change):
    seen = forward(model)
    seen[place].register_hook(CHANGES[change])
    with pytest.raises(eg.EachgradError, match="hook changes the gradient"):
        eg.per_sample(seen["losses"], model)


@pytest.mark.parametrize("place", PLACES)
def test_a_hook_that_only_looks(model, place):
    seen = forward(model)
    expected = one_pass_per_loss(seen["losses"], trainable(model))
    seen[place].register_hook(lambda grad: None)
    assert_exact(eg.per_sample(seen["losses"], model), expected)


def test_an_activation_hook_sees_the_true_gradient_once(model):
    seen, shown = forward(model), []
    (expected,) = torch.autograd.grad(seen["losses"].sum(), seen["middle"], retain_graph=True)
    seen["middle"].register_hook(shown.append)
    eg.per_sample(seen["losses"], model)
    assert len(shown) == 1
    assert torch.equal(shown[0], expected)


def test_a_hook_on_an_older_graph_is_still_found(model):
    older = forward(model)
    older["middle"].register_hook(CHANGES["mix"])
    eg.per_sample(forward(model)["losses"], model)
    with pytest.raises(eg.EachgradError, match="hook"):
        eg.per_sample(older["losses"], model)


@pytest.mark.parametrize("place", ["lowest", "middle", "derived weight"])
@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_a_node_hook_that_changes_a_gradient_is_refused(model, place, register):
    seen = forward(model)

    def doubled(grads, *_):
        return tuple(None if grad is None else 2 * grad for grad in grads)

    getattr(seen[place].grad_fn, register)(doubled)
    with pytest.raises(eg.EachgradError, match="hook"):
        eg.per_sample(seen["losses"], model)


@pytest.mark.parametrize("changes", [False, True])
def test_module_backward_hooks(model, changes):
    model[1].register_full_backward_hook(lambda _, grads, __: (2 * grads[0],) if changes else None)
    losses = model(floats(3)).sin().sum(1)
    if changes:
        with pytest.raises(eg.EachgradError, match="hook changes the gradient"):
            eg.per_sample(losses, model)
    else:
        expected = one_pass_per_loss(losses, trainable(model))
        assert_exact(eg.per_sample(losses, model), expected)


def test_a_hook_on_a_graph_from_a_busier_thread_is_seen():
    layer = nn.Linear(3, 3)

    def forward(number_to_pass):
        while nodes.next_sequence_number() < number_to_pass:
            layer.bias.view(3)
        hidden = layer(torch.ones(2, 3))
        hidden.register_hook(lambda grad: 2 * grad)
        return hidden.sum(1)

    def two_passes():
        losses = busy.submit(forward, 100).result()
        eg.per_sample(layer(torch.ones(2, 3)).sum(1), layer)
        eg.per_sample(losses, layer)

    with ThreadPoolExecutor(1) as busy, ThreadPoolExecutor(1) as fresh:
        error = fresh.submit(two_passes).exception(30)
    assert "hook changes" in str(error)

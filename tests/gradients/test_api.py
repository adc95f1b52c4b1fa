"""Arguments, errors, and what a result promises."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import eachgrad as eg
from eachgrad.forms import base
from tests.gradients.battery import assert_losses_exact, joined, losses_of
from tests.zoo import CASES, MIXING, N
from tests.zoo.cases import chain, floats
from tests.zoo.derived_weights import StandardisedConv


@pytest.fixture
def model():
    return chain(nn.Linear(3, 4), nn.Linear(4, 2)).double()


@pytest.fixture
def losses(model):
    return model(floats(3)).square().sum(1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.mean, 'reduction="none"'),
        (lambda losses: losses[:, None], r"shape \[5, 1\]"),
        (torch.detach, "no autograd graph"),
        (list, "is a list"),
    ],
)
def test_bad_losses(model, losses, spoil, message):
    for function in (eg.per_sample, eg.explain, eg.check):
        with pytest.raises(eg.InvalidArgument, match=message):
            function(spoil(losses), model)


@pytest.mark.parametrize("name", ["mlp", "custom_function", "unet2d"])
def test_a_freed_graph(name):
    case = CASES[name]()
    losses = losses_of(case)
    losses.sum().backward()
    with pytest.raises(eg.EachgradError, match=r"freed.*retain_graph=True"):
        eg.per_sample(losses, case.model)


def test_the_graph_is_freed_unless_it_is_retained(model, losses):
    eg.explain(losses, model)
    first = eg.per_sample(losses, model, retain_graph=True).norms()
    assert torch.equal(eg.per_sample(losses, model).norms(), first)
    with pytest.raises(eg.EachgradError, match="freed"):
        eg.per_sample(losses, model)


def test_bad_models(model, losses):
    weight = model[0].weight
    for bad, message in [
        ({}, "no trainable parameters"),
        (nn.Linear(2, 2).requires_grad_(False), "no trainable parameters"),
        (model.parameters(), "named_parameters"),
        ({"a": weight, "b": weight}, "same tensor"),
        ({"a": 1.0}, "'a' is a float"),
    ]:
        with pytest.raises(eg.InvalidArgument, match=message):
            eg.per_sample(losses, bad)


def test_bad_bounds_and_masks_leave_the_graph_whole(model, losses):
    for bound in (0, -1.0, float("inf"), float("nan"), None, "1", True):
        with pytest.raises(eg.InvalidArgument, match="positive, finite"):
            eg.clipped_sum(losses, model, bound)
    for keep, message in [
        ({"0.wieght": torch.ones(4, 3).bool()}, "'0.wieght', which names no"),
        ({"0.weight": torch.ones(3, 4).bool()}, r"shape \[3, 4\].*shape \[4, 3\]"),
        ({"0.weight": torch.ones(4, 3)}, r"torch\.bool"),
        (torch.ones(4, 3).bool(), "mapping"),
    ]:
        with pytest.raises(eg.InvalidArgument, match=message):
            eg.clipped_sum(losses, model, 1.0, keep=keep)
    assert eg.clipped_sum(losses, model, 1.0).norms.shape == (N,)


def test_bad_weights_and_directions(model, losses):
    grads = eg.per_sample(losses, model)
    for weights in (torch.ones(N + 1), torch.ones(N, 1), [1.0] * N, {"0.bias": torch.ones(N)}):
        with pytest.raises(eg.InvalidArgument, match="weights"):
            grads.sum(weights)
    with pytest.raises(eg.InvalidArgument, match=r"no entry for '0\.weight'"):
        grads.dot({})
    with pytest.raises(eg.InvalidArgument, match=r"direction\['0.weight'\] has shape \[3, 4\]"):
        grads.dot(grads.sum() | {"0.weight": torch.ones(3, 4)})


def test_a_changed_input_or_mask_is_noticed(model):
    x, keep = floats(3), {"0.bias": torch.ones(4).bool()}
    grads = eg.per_sample(model(x).sum(1), model)
    masked = grads.masked(keep)
    keep["0.bias"][0] = False
    with pytest.raises(eg.EachgradError, match="changed in place"):
        masked.norms()
    x.add_(1)
    with pytest.raises(eg.EachgradError, match=r"'0\.weight'.*changed in place"):
        grads.norms()


def test_a_changed_weight_is_noticed_where_it_matters(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 50)
    case = CASES["weight_standardised"]()
    grads = eg.per_sample(losses_of(case), case.model)
    with torch.no_grad():
        case.model[2].weight.add_(1)
    with pytest.raises(eg.EachgradError, match="changed in place"):
        grads.norms()


@pytest.mark.parametrize("name", ["vit", "weight_standardised", "custom_function"])
@pytest.mark.parametrize("chunk", [50, base.CHUNK_VALUES])
def test_results_are_the_callers_own(name, chunk, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", chunk)
    case = CASES[name]()
    grads = eg.per_sample(losses_of(case), case.model)
    before = joined(grads.stack(), 1)
    for result in (grads.stack(), grads.sum(), grads.variance(), grads.sum_of_squares()):
        for tensor in result.values():
            assert not tensor.requires_grad
            tensor.zero_()
    assert torch.equal(joined(grads.stack(), 1), before)


def test_masks_compose(model, losses):
    first, second = (torch.rand(4, 3) < 0.7 for _ in range(2))
    grads = eg.per_sample(losses, model)
    twice = grads.masked({"0.weight": first}).masked({"0.weight": second})
    assert torch.equal(twice.norms(), grads.masked({"0.weight": first & second}).norms())


def test_an_empty_batch(model):
    losses = model(floats(3)[:0]).sum(1)
    result = eg.clipped_sum(losses, model, 1.0)
    assert result.norms.shape == (0,)
    assert not joined(result.grads).any()
    assert eg.per_sample(losses, model).stack()["0.weight"].shape == (0, 4, 3)


def test_a_mapping_may_hold_inputs_and_derived_tensors(model):
    x, derived = floats(3).requires_grad_(), model[0].weight.exp()
    hidden = x @ derived.T
    tensors = {"x": x, "derived": derived, "weight": model[0].weight, "hidden": hidden}
    assert_losses_exact(model[2](hidden).sin().sum(1), tensors)


def test_losses_that_are_a_parameter():
    values = torch.randn(2, N, dtype=torch.float64, requires_grad=True)
    assert_losses_exact(values[1], {"values": values})


def test_explain_says_why(model):
    for name, parameter, fragments in [
        ("custom_function", "2.scale", ["generic", "no rule for ScaledSineBackward", "probed"]),
        ("weight_standardised", "2.weight", ["patches", "made dense", "derived"]),
        ("tied_embedding", "0.weight", ["EmbeddingBackward0", "MmBackward0", "cross term"]),
        ("frozen_and_unused", "spare_head.weight", ["zero"]),
        ("batch_norm_train", "0.weight", ["samples interact in NativeBatchNormBackward0"]),
    ]:
        case = (CASES | MIXING)[name]()
        lines = str(eg.explain(losses_of(case), case.model)).splitlines()
        text = next(line for line in lines if line.startswith(parameter + " ")) + lines[-1]
        assert [fragment for fragment in fragments if fragment not in text] == []


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        sizes = [tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in tensors]
        self.values = max([self.values, *sizes])
        return result


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["linear", "sequence", "embedding", "conv", "standardised"])
def test_clipping_never_holds_every_samples_gradient(kind, masked):
    count = 64
    layer, x = {
        "linear": lambda: (nn.Linear(512, 512), torch.randn(count, 512)),
        "sequence": lambda: (nn.Linear(512, 512), torch.randn(count, 3, 512)),
        "embedding": lambda: (nn.Embedding(4096, 64), torch.randint(4096, (count, 8))),
        "conv": lambda: (nn.Conv1d(256, 512, 2), torch.randn(count, 256, 4)),
        "standardised": lambda: (StandardisedConv(256, 256, 2), torch.randn(count, 256, 2, 3)),
    }[kind]()
    keep = {"weight": torch.rand(layer.weight.shape) < 0.5} if masked else None
    losses = layer(x).sin().flatten(1).sum(1)
    with LargestTensor() as largest:
        eg.clipped_sum(losses, layer, 1.0, keep=keep)
    assert layer.weight.numel() <= largest.values <= count * layer.weight.numel() / 4


@pytest.mark.parametrize("name", ["unet2d", "vit", "gru", "mha_sequence_first"])
def test_one_backward_pass_and_no_weight_gradients(name, monkeypatch):
    case, calls, grad = CASES[name](), [], torch.autograd.grad
    eg.per_sample(losses_of(case), case.model)
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(a) or grad(*a, **k))
    eg.clipped_sum(losses_of(case), case.model, 1.0)
    ((_, edges, *_),) = calls
    assert not any(hasattr(edge.node, "variable") for edge in edges)

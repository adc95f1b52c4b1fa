"""The ways in which reading ownership off a graph can go silently wrong."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.forms import base
from eachgrad.graph.probe import codes
from tests.gradients.battery import (
    assert_case_exact,
    assert_close,
    assert_exact,
    assert_losses_exact,
    joined,
    losses_of,
    one_pass_per_loss,
    slow_parts,
)
from tests.zoo import CASES, N, oracle, trainable
from tests.zoo.bare_parameters import ScaledSine
from tests.zoo.cases import chain, floats, make_case, tokens


class Reorder(torch.autograd.Function):
    """The same node, whatever it does to the samples."""

    @staticmethod
    def forward(ctx, x, order):
        ctx.order = order
        return x[order]

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(grad).index_add(0, ctx.order, grad), None


def opaque(x):
    return Reorder.apply(x, torch.arange(len(x)))


def two_layers():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double()


def test_a_probe_is_never_reused_for_another_batch():
    model = two_layers()
    for order in ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 1, 2, 0, 4], [0, 1, 2, 3, 4]):
        hidden = Reorder.apply(model[0](floats(3)), torch.tensor(order))
        assert_losses_exact(model[1](hidden.tanh()).square().sum(1), model)


def test_a_zero_initialised_layer_hides_no_owner_from_later_batches():
    model = two_layers()
    nn.init.zeros_(model[1].weight)
    for _ in range(3):
        hidden = Reorder.apply(model[0](floats(3)), torch.randperm(N))
        assert_losses_exact(model[1](hidden.tanh()).square().sum(1), model)
        nn.init.normal_(model[1].weight)


@pytest.mark.parametrize("kept", [[1, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 0]])
def test_masked_samples_below_a_probe(kept):
    model = two_layers()
    hidden = Reorder.apply(model[0](floats(3)), torch.tensor([2, 0, 1, 4, 3]))
    assert_losses_exact(model[1](hidden).square().sum(1) * torch.tensor(kept), model)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_changing_order(kind):
    model = nn.ModuleList([nn.Linear(2, 3), kind(3, 4, bidirectional=True)]).double()
    for lengths in ([4, 3, 2, 2, 1], [1, 4, 2, 3, 2], [2, 2, 1, 3, 4]):
        packed = rnn.pack_padded_sequence(model[0](floats(4, 2)), lengths, True, False)
        outputs, _ = rnn.pad_packed_sequence(model[1](packed)[0], batch_first=True)
        assert_losses_exact(outputs.square().sum((1, 2)), model)


def test_a_shared_table_whose_rows_look_owned():
    table = nn.Linear(3, 4).double()
    for picks in ([0, 1, 2, 3, 4], [3, 1, 0, 4, 2], [0, 0, 2, 2, 2]):
        assert_losses_exact(opaque(table(floats(3)))[picks].square().sum(1), table)


@pytest.mark.parametrize("count", [2, 21, 70, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_at_any_batch_size_and_precision(count, dtype):
    layer, x, order = (
        nn.Linear(3, 2).to(dtype),
        torch.randn(count, 3).to(dtype),
        torch.randperm(count),
    )
    losses = Reorder.apply(layer(x), order).sum(1)
    assert slow_parts(losses, layer) == ["ReorderBackward"]
    assert torch.equal(eg.per_sample(losses, layer).stack()["weight"][:, 0], x[order].float())


@pytest.mark.parametrize("count", [2, 3, 16, 21, 600])
def test_no_code_contains_another(count):
    table = codes(count).long()
    shared = table.T @ table
    assert ((shared == shared.diagonal()).sum(1) == 1).all()


def test_a_huge_sample_does_not_take_over_a_shared_gradient():
    scale, x = torch.rand(4, requires_grad=True), torch.randn(N, 4)
    losses = ScaledSine.apply(x, scale.exp()).sum(1) * torch.tensor([1, 1e15, 1, 1e-15, 1])
    expected = one_pass_per_loss(losses, {"scale": scale})["scale"]
    found = eg.per_sample(losses, {"scale": scale}).stack()["scale"]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_opposite_samples_do_not_cancel_in_the_probe():
    scale = torch.rand(2, dtype=torch.float64, requires_grad=True)
    signs = torch.tensor([1.0, -1.0, -1.0, 1.0], dtype=torch.float64)
    assert_losses_exact(
        ScaledSine.apply(signs[:, None].expand(4, 2), scale.exp()).sum(1), {"s": scale}
    )


class NormalisedGradient(torch.autograd.Function):
    """A backward pass that is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm().clamp(min=1e-12)


@pytest.mark.parametrize("place", ["activation", "weight"])
def test_a_backward_function_that_rescales_by_the_whole_gradient(place, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 10)
    weight, x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), floats(3)
    if place == "weight":
        hidden = x @ NormalisedGradient.apply(weight)
    else:
        hidden = NormalisedGradient.apply(x @ weight)
    assert_losses_exact(hidden.sin().sum(1), {"weight": weight})


def test_a_backward_function_that_overwrites_a_needed_gradient_is_refused():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    eg.rules.sample_dims(Doubled)(lambda ctx, dim: [dim])
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    hidden = model[0](torch.randn(N, 3))
    with pytest.raises(eg.EachgradError, match="in place"):
        eg.per_sample((Doubled.apply(hidden) + model[1](hidden)).square().sum(1), model)


def test_a_loop_over_samples():
    model, x = two_layers(), floats(3)
    outputs = model(x)
    assert_losses_exact(torch.stack([row.sin().sum() for row in outputs]), model)
    assert_losses_exact(torch.cat([model(x[n : n + 1]).sin().sum(1) for n in range(N)]), model)


def test_scale_grad_by_freq_counts_within_each_record():
    assert_case_exact(make_case(nn.Embedding(11, 3, scale_grad_by_freq=True), tokens(9) % 3))
    bags = nn.EmbeddingBag(11, 3, scale_grad_by_freq=True)
    with pytest.raises(eg.EachgradError, match="scale_grad_by_freq"):
        eg.per_sample(bags(tokens(4)).sum(1), bags)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("shared", [False, True])
def test_sparse_embeddings(kind, shared):
    table, ids, x = kind(11, 3).double(), tokens(4), floats(1)

    def losses():
        return (table(ids[:1] if shared else ids).flatten(1) * x).sin().sum(1)

    expected = one_pass_per_loss(losses(), trainable(table))
    table.sparse = True
    assert_exact(eg.per_sample(losses(), table), expected)


def test_complex_parameters_are_refused():
    weight = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    with pytest.raises(eg.EachgradError, match=r"'weight' is complex.*view_as_real"):
        eg.per_sample((floats(3) * weight).abs().sum(1), {"weight": weight})
    parts = torch.view_as_real(weight.detach()).requires_grad_()
    assert_losses_exact((floats(3) * torch.view_as_complex(parts)).abs().sum(1), {"parts": parts})


@pytest.mark.parametrize(
    "name", ["unet2d", "vit", "custom_function", "weight_standardised", "lstm"]
)
def test_a_whole_model_inside_a_checkpoint(name):
    case = CASES[name]()
    losses = case.losses(checkpoint(case.model, *case.inputs, use_reentrant=False), case.targets)
    assert_exact(eg.per_sample(losses, case.model), oracle(case))


def test_a_checkpoint_with_dropout_is_recomputed_twice_at_most():
    model = nn.Sequential(chain(*(nn.Linear(3, 3) for _ in range(4))), nn.Dropout()).double()
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    losses = checkpoint(model, floats(3), use_reentrant=False).sin().sum(1)
    grads = eg.per_sample(losses, model, retain_graph=True)
    assert len(calls) <= 3
    assert_exact(grads, one_pass_per_loss(losses, trainable(model)))


def test_a_reentrant_checkpoint_is_refused():
    model = two_layers()
    outputs = checkpoint(model[1], model[0](floats(3)), use_reentrant=True)
    with pytest.raises(eg.EachgradError, match="use_reentrant=False"):
        eg.per_sample(outputs.sum(1), model)


@pytest.mark.parametrize("name", ["mlp", "unet2d", "conv1d_grouped", "layer_scale", "prelu"])
def test_a_gradient_penalty_is_added_up_per_record(name):
    case = CASES[name]()

    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.critic = case.model

        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                scores = self.critic(x).flatten(1)
                (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
                return scores + (slope.flatten(1).norm(dim=1, keepdim=True) - 1).square()

    penalised = make_case(Penalised(), *case.inputs)
    assert_case_exact(penalised)
    assert eg.explain(losses_of(penalised), penalised.model).probed == ()


def test_weight_decay_inside_each_loss():
    model = two_layers()
    decay = sum(parameter.square().sum() for parameter in model.parameters())
    assert_losses_exact(model(floats(3)).sin().sum(1) + 0.1 * decay, model)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("layer", ["linear", "tied"])
def test_clipping_bounds_where_gram_norms_cancel(size, layer):
    weight = torch.zeros(64, 64, requires_grad=True)
    x, g = size * torch.randn(1, 1, 64), torch.randn(1, 1, 64)
    if layer == "linear":
        x, g = torch.cat([x, x + torch.randn_like(x)], 1), torch.cat([g, -g], 1)
        loss = ((x @ weight) * g).sum((1, 2))
    else:
        looked_up = (F.embedding(torch.tensor([[3]]), weight) * (x + g)).sum((1, 2))
        loss = looked_up - ((F.one_hot(torch.tensor([[3]]), 64).float() @ weight) * x).sum((1, 2))
    result = eg.clipped_sum(loss, {"weight": weight}, 1.0)
    assert 0.25 < result.grads["weight"].double().norm() <= 1 + 1e-3


def test_variance_is_never_negative():
    layer = nn.Linear(30, 20)
    x = 100 + 1e-4 * torch.randn(64, 30)
    assert joined(eg.per_sample(layer(x).sum(1), layer).variance()).min() >= 0


def test_a_compiled_model():
    case = CASES["unet2d"]()
    outputs = torch.compile(case.model, backend="aot_eager")(*case.inputs)
    assert_exact(eg.per_sample(case.losses(outputs, case.targets), case.model), oracle(case))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("used", ["sequence", "output", "cell", "all"])
def test_the_fused_lstm(bias, used):
    lstm = nn.LSTM(3, N, num_layers=2, bias=bias, bidirectional=True)
    start = torch.randn(2, 4, 1, N, requires_grad=True)
    sequence, (output, cell) = lstm(torch.randn(N, N, 3), tuple(start.repeat(1, 1, N, 1)))
    parts = {"sequence": [sequence], "output": [output], "cell": [cell]}
    losses = sum(part.sin().sum((0, 2)) for part in parts.get(used, [sequence, output, cell]))
    assert slow_parts(losses, lstm) == []
    assert_losses_exact(losses, {"start": start, **trainable(lstm)}, 1e-4)


def test_each_graph_stands_alone():
    model = two_layers()
    first, second = (model(floats(3)).sin().sum(1) for _ in range(2))
    expected = one_pass_per_loss(first, trainable(model))
    grads = eg.per_sample(first, model)
    assert_losses_exact(second, model)
    assert_exact(grads, expected)


@pytest.mark.parametrize("name", ["unet2d", "custom_function", "weight_standardised"])
def test_nothing_outlives_its_result_even_without_the_garbage_collector(name):
    case = CASES[name]()
    eg.per_sample(losses_of(case), case.model).norms()
    gc.disable()
    try:
        batch = case.inputs[0].clone()
        alive = weakref.ref(batch.untyped_storage())
        eg.per_sample(case.losses(case.model(batch), case.targets), case.model).norms()
        del batch
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["mixture_of_experts", "unet2d"])
def test_the_random_state_is_left_alone(name):
    case = CASES[name]()
    before = torch.get_rng_state()
    assert_close(
        eg.per_sample(losses_of(case), case.model).norms(),
        joined(oracle(case), 1).norm(dim=1),
        1e-9,
    )
    assert torch.equal(before, torch.get_rng_state())


class WithExtras(torch.autograd.Function):
    """Returns and takes things that have no gradient, between those that do."""

    @staticmethod
    def forward(ctx, label, x, constant, scale):
        ctx.save_for_backward(x, scale)
        places = x.argmax(-1)
        ctx.mark_non_differentiable(places)
        return None, x * scale, places, x + scale

    @staticmethod
    def backward(ctx, _, product, __, total):
        x, scale = ctx.saved_tensors
        return None, product * scale + total, None, (product * x + total).sum_to_size(scale.shape)


@pytest.mark.parametrize("used", [[1], [3], [1, 3]])
@pytest.mark.parametrize("place", ["activation", "weight"])
def test_a_function_with_outputs_that_have_no_gradient(used, place, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 10)
    layer, x = nn.Linear(3, 3).double(), floats(3)
    operand = layer.weight if place == "weight" else layer(x)
    outputs = WithExtras.apply("label", operand, torch.ones(1), layer.bias)
    hidden = sum(outputs[index] for index in used)
    assert_losses_exact((x @ hidden if place == "weight" else hidden).sin().sum(1), layer)


def test_a_layer_that_reaches_another_only_through_an_empty_tensor():
    model, x = two_layers(), floats(3)
    hidden = model[0](x)
    outputs = model[1](torch.cat([hidden[:, :0], floats(4)], 1))
    assert_losses_exact(outputs.sin().sum(1) + hidden.sin().sum(1), model)
